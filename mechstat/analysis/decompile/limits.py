"""The models that a search can take on. Others are refused before any work is done."""

from mechstat.analysis.decompile.binding import signature_of
from mechstat.analysis.engine.study import Study
from mechstat.core.errors import Unavailable
from mechstat.programs.signature import Signature

#: The search's cost grows with each of these.
MOST = {"layers": 12, "heads in all": 256, "positions": 1024, "numbers in an input or the output": 512}


def searchable_signature(study: Study) -> Signature:
    shape = study.model.shape
    if not shape.n_layers * shape.n_heads:
        raise Unavailable("This model has no heads to write as gathers. mechstat.identify needs only its outputs.")
    shape.require_reachable("z")
    shape.require_reachable("pattern")
    if (signature := signature_of(study)) is None:
        raise Unavailable(
            "A program has one position for each of the task's tokens, points or labels, and this model lays its "
            "episodes out in another way, as a text template does. mechstat.explain can still say where its heads look."
        )
    widest = max(study.output.width, *signature.widths().values())
    sizes = (shape.n_layers, shape.n_layers * shape.n_heads, study.layout.n_positions, widest)
    if excess := [f"{size:,} {what}" for (what, most), size in zip(MOST.items(), sizes, strict=True) if size > most]:
        fitting = ", ".join(f"{most:,} {what}" for what, most in MOST.items())
        raise Unavailable(f"This model is too large to search: it has {' and '.join(excess)}. What fits: {fitting}.")
    study.mixing.require_one_kind()
    return signature
