"""Text in and out: printing, mistakes, limits and files."""

import pickle
import random
import re

import pytest
import torch
from programs.arbitrary import arbitrary_text
from programs.kit import EVERY_KIND, KINDS, ROOT, bundled, hand_written, program, text

import mechstat
from mechstat import MechstatError, Program
from mechstat.programs.program import listing_of, retuned

EPISODES = KINDS["tokens"].task.sample(4)


def mistakes(source):
    """By line."""
    with pytest.raises(MechstatError) as caught:
        Program(source)
    found = {}
    for number, message in re.findall(r"line (\d+): (.*)", str(caught.value)):
        found[int(number)] = found.get(int(number), "") + message
    return found


@pytest.mark.parametrize("kind", EVERY_KIND.values(), ids=EVERY_KIND)
def test_printing_and_parsing_change_nothing(kind):
    for seed in range(25):
        source = arbitrary_text(kind, seed)
        first = Program(source)
        again = Program(str(first))
        assert str(first) != source  # it had brackets and spaces to lose
        assert listing_of(again) == listing_of(first)
        assert listing_of(again).constants == listing_of(first).constants
        assert str(again) == str(first)
        unfolded = [line for line in str(first).splitlines() if not line.startswith((" ", ")"))]
        assert len(unfolded) == len(source.splitlines())


def test_the_printed_text_is_aligned_and_keeps_every_comment():
    source = """
        # mechstat program 1
        # About it.
        inputs=Tokens( vocab = 3 )   # what it takes


        a,b=gather(token,  # first part
            # second part
            at(0), heads="l0h1, L0H0",
            score=+2.50*(back(1)),
        )
        output=((a))-(b*token-a)*-1e-7#last
        # The end.

    """
    assert str(Program(source)).splitlines() == [
        "# mechstat program 1",
        "# About it.",
        "inputs = Tokens(vocab=3)" + " " * 52 + "# what it takes",
        "",
        'a, b   = gather(token, at(0), score=2.5 * back(1), heads=["L0H1", "L0H0"])  # first part; second part',
        "output = a - (b * token - a) * -1e-07" + " " * 39 + "# last",
        "# The end.",
    ]


def test_constants_are_counted_as_they_appear():
    counted = program(
        "a = gather(shift(token, 2), score=3 * back(2) - 3 * first + 0 * distance + 1.0 * source(at(5)))  # 7",
        "b = table(a[1:3], [[0.5, 1, 0], [-1, -0.5, 2]]) + band(a, [0.1, 1, 0.2])",
        "output = -1 * b / 4",
    )
    assert counted.n_constants == 2 + 3 + 2 + 1
    assert [hand_written(name).n_constants for name in ("mean-shift-seed-2", "regression-10")] == [16, 142]


def test_heads_are_listed_by_gather():
    bound = program(
        'a = gather(token, heads="L0H1")', "b = gather(token)", 'output = gather(a + b, heads=["L1H0", "L1H2"])'
    )
    assert bound.heads == [["L0H1"], ["L1H0", "L1H2"]]


def test_new_constants_print_with_their_signs_tidied():
    old = program("output = 2 * token + 3 * token / 4 - 5 * (6 + token) * 7")
    new = retuned(listing_of(old), [-2, -3, -4, -5, -6, -7])
    assert str(new).endswith("output = -2 * token - 3 * token / -4 + 5 * (-6 + token) * -7\n")


def test_all_mistakes_are_found_at_once_each_with_its_line():
    found = mistakes(
        text(
            'before = gather(tokn, score=9 * back(1), heads="L0H1")',
            "slip = token + position",
            'twice = gather(token, heads="L0H1")',
            'late = gather(token, heads="L2H0")',
            'early = gather(token, score=dot(token, source(2 * late)), heads="L1H0")',
            "broken = log(token",
            "fine = before + slip + broken",
            "output = fine + one + other",
        )
    )
    assert list(found) == [3, 4, 5, 7, 8, 10]
    assert "Did you mean 'token'?" in found[3]
    assert "a vector of 3 with a number" in found[4]
    assert "L0H1 is bound twice: line 3" in found[5]
    assert "L1H0 can't read `late`, which needs the gather of line 6, in layer 2" in found[7]
    assert "never closed" in found[8]
    assert "'one'" in found[10] and "'other'" in found[10]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a = later", "not defined until line 4"),
        ("a = solve(token)", "Unknown function 'solve'"),
        ("a = token ** 2", "no powers"),
        ("a = token * [1, 2]", "a vector of 3 with a vector of 2"),
        ("a = max(token, position)", "a vector of 3 with a number"),
        ("a = dot(token, position)", "one width"),
        ("a = dot(token)", "dot(u, v)"),
        ("a = log(a=token)", "log(a)"),
        ("a = token[3]", "coordinates 0 to 2"),
        ("a = token[0:3:2]", "no step"),
        ("a = token[position]", "plain whole number"),
        ("a = table(token, [[1, 2], [3, 4]])", "needs 3 rows"),
        ("a = table(token, [[1, 2], [3], [4]])", "equally long"),
        ("a = table(token, [1, 2, position])", "only constants"),
        ("a = band(token, [1, 2])", "odd count"),
        ("a = at(-1)", "from 0"),
        ("a = 1e999", "too large"),
        ("a = " + "9" * 400, "too large"),
        ("a = True", "only numbers"),
        ("a = first", "at(0)"),
        ("a = gather(source(token))", "belongs in a gather's score"),
        ("a = 2 * gather(token)", "a line of its own"),
        ("a = gather(token, position)", "2 values into 1"),
        ("a, b = token", "Only a gather"),
        ("a = gather(token, score=token)", "A score is a number"),
        ("a = gather(token, score=tanh(dot(token, source(token))))", "sum of products"),
        ("a = gather(token, score=norm(token - source(token)))", "only in a dot product"),
        ("a = gather(token, score=1 / (position + source(position)))", "divided by"),
        ("a = gather(token, score=source(back(1)))", "no relation inside"),
        ("a = gather(token, score=" + " * ".join(["(position + first)"] * 9) + ")", "limit of 256 terms"),
        ("a = gather(token, linear=True)", "needs one"),
        ("a = gather(token, score=first, linear=1)", "True or False"),
        ("a = gather(token, head='L0H0')", "Did you mean 'heads'?"),
        ("a = gather(token, heads=L0H0)", "with its quotes"),
        ("a = gather(token, heads='0.1')", "not the name of a head"),
        ("a = gather(token, heads=['L0H0', 'L1H0'])", "of one layer"),
        ("a = gather(token, heads=['L0H0', 'L0H0'])", "bound twice"),
        ("a = gather(token, score=first, score=first)", "twice"),
        ("token = 1", "the language's own"),
        ("a, a = gather(token, token)", "already"),
        ("_a = 1", "underscore"),
        ("a = 1; b = 2", "one definition"),
        ("a = 2 \N{MINUS SIGN} 1", "U+2212"),
        ("a = 1 # \x00", "unprintable"),
        ("a = " + "outer(token, " * 11 + "token" + ")" * 11, "limit is 65,536"),
    ],
)
def test_a_mistake_is_named_with_its_line(line, message):
    found = mistakes(text(line, "later = token", "output = token"))
    assert list(found) == [3]
    assert message in found[3]


def test_a_head_reads_only_what_an_earlier_layer_could_have_made():
    unbound = ["a = gather(token)", "b = gather(a)", "c = tanh(b)"]
    assert "in layer 1 or later" in mistakes(text(*unbound, 'output = gather(c, heads="L1H0")'))[6]
    assert program(*unbound, 'output = gather(c, heads="L2H0")').heads == [["L2H0"]]
    assert 4 in mistakes(text('a = gather(token, heads="L0H0")', 'output = gather(a, heads="L0H1")'))


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("", 1, "begins with"),
        ("programs/mine.txt", 1, "Program.load"),
        ("\n\n# mechstat program 2\nanything new", 3, "Upgrade mechstat"),
        ("# mechstat program 1\noutput = token", 2, "states what it takes"),
        (text("a = token"), 3, "No line defines `output`"),
        (text("output = token", signature="Tokens(vocab=3, length=8)"), 2, "any length"),
        (text("output = token", signature="Token(vocab=3)"), 2, "Choose from"),
        (text("output = token", signature="Tokens()"), 2, "Give the size"),
        (text("output = token", signature="Tokens(vocab=0)"), 2, "at least 1"),
        (text("output = token", signature="Tokens(vocab=10000000)"), 2, "past 65,536"),
        (text("output = x", signature="Vectors(dim=2, prefix=1)"), 2, "Unknown argument"),
        (text("output = y", signature="Labelled(dim=2, n_classes=3)"), 3, "Unknown name 'y'"),
    ],
)
def test_the_opening_lines_are_checked(source, line, message):
    found = mistakes(source)
    assert list(found) == [line]
    assert message in found[line]


def test_text_is_never_executed(tmp_path):
    trace = tmp_path / "trace"
    for line in (f"open({str(trace)!r}, 'w')", f"__import__('pathlib').Path({str(trace)!r}).touch()"):
        for source in (f"output = {line}", line, f"output = gather(token, heads={line})"):
            assert 3 in mistakes(text(source))
        assert 2 in mistakes(text("output = token", signature=f"Tokens(vocab={line})"))
    assert not trace.exists()


@pytest.mark.parametrize(
    "value",
    ["(" * 5000 + "1" + ")" * 5000, "-" * 50_000 + "1", "1" + " + 1" * 40_000, "tanh(" * 101 + "1" + ")" * 101],
    ids=["brackets", "signs", "sum", "calls"],
)
def test_deep_nesting_is_refused(value):
    assert "nests more than 100" in mistakes(text(f"output = {value}"))[3]


def test_the_deepest_nesting_allowed_runs_prints_and_exports():
    deep = program("output = " + "tanh(" * 99 + "token" + ")" * 99)
    module = {}
    exec(deep.to_python(), module)
    assert Program(str(deep)) == deep
    torch.testing.assert_close(torch.from_numpy(module["predict"](EPISODES.inputs["tokens"].numpy())), deep(EPISODES))


def test_text_past_the_limits_is_refused(tmp_path):
    with pytest.raises(MechstatError, match="may have 200,000"):
        Program(text("#" * 200_000))
    with pytest.raises(MechstatError, match="may have 1,000 lines"):
        Program(text(*(f"a{index} = 1" for index in range(1000))))
    (tmp_path / "large.txt").write_bytes(b" " * 800_001)
    with pytest.raises(MechstatError, match="larger than the limit"):
        Program.load(tmp_path / "large.txt")


def mutated(source, rng):
    pieces = re.findall(r"\w+|\s+|.", source)
    odd = [*"()[]=,:*#'\"\\\n\t\x0c\ud800é{}@", "lambda", "None", "1j", "0x" + "f" * 5000, "gather", "source", "f'{"]
    for _ in range(rng.choice([1, 1, 2, 5])):
        place = rng.randrange(8, len(pieces))
        pieces[place : place + rng.choice([0, 1, 1, 3])] = rng.choice([[], [rng.choice(pieces)], [rng.choice(odd)]])
    return "".join(pieces)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
def test_a_fuzzed_text_is_a_program_or_is_refused_with_a_line():
    rng, outcomes = random.Random(0), []
    sources = [(kind, arbitrary_text(kind, seed)) for kind in EVERY_KIND.values() for seed in range(3)]
    for kind, source in sources * 60:
        try:
            parsed = Program(mutated(source, rng))
            assert Program(str(parsed)) == parsed
            compile(parsed.to_python(), "exported", "exec")
            assert len(parsed.predict(kind.task.sample(2))) == 2
            outcomes.append("ran")
        except MechstatError as error:
            assert re.search(r"line \d+: ", str(error)), error
            outcomes.append("refused")
    assert min(outcomes.count("ran"), outcomes.count("refused")) > 50


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_file_as_people_save_it_is_the_same_program(encoding, newline, tmp_path):
    clean = program("größe = gather(token, score=2 * back(1))  # R² 0.7", "output = größe")
    (tmp_path / "p.txt").write_bytes(str(clean).replace("\n", f" {newline}").encode(encoding))
    assert Program.load(tmp_path / "p.txt") == clean


def test_a_file_that_cannot_be_read_says_why(tmp_path):
    (tmp_path / "p.txt").write_bytes(text("output = token  # R²").encode("cp1252"))
    for name, message in (("p.txt", "not UTF-8"), ("missing.txt", "Can't read"), ("", "Can't read")):
        with pytest.raises(MechstatError, match=message):
            Program.load(tmp_path / name)
    with pytest.raises(MechstatError, match="from its text"):
        Program(tmp_path / "p.txt")


def test_a_program_pickles_as_its_text():
    assert pickle.loads(pickle.dumps(bundled("order-switch"))) == bundled("order-switch")


@pytest.mark.parametrize("path", sorted(ROOT.glob("models/*/program.txt")), ids=lambda path: path.parent.name)
def test_the_bundled_programs_are_stored_as_they_print(path):
    assert str(mechstat.Program.load(path)) == path.read_text("utf-8")
