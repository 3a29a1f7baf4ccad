"""Checks of a report that any browser can run."""

import re
import subprocess

# Names of the figures in which a label leaves the frame, or two labels overlap.
UNTIDY = """() => [...document.querySelectorAll('.js-plotly-plot')].filter(plot => {
    const frame = plot.getBoundingClientRect();
    const boxes = [...plot.querySelectorAll('.infolayer text, [class$=tick] text')]
        .filter(text => text.textContent.trim() && !text.getAttribute('transform')?.match(/rotate\\(-?[1-8]\\d/))
        .map(text => text.getBoundingClientRect()).filter(box => box.width);
    const outside = box => box.left < frame.left - 1 || box.right > frame.right + 1 || box.bottom > frame.bottom + 1;
    const meet = (a, b) => a !== b && a.left + 2 < b.right && b.left + 2 < a.right
        && a.top + 3 < b.bottom && b.top + 3 < a.bottom;
    return boxes.some(a => outside(a) || boxes.some(b => meet(a, b)));
}).map(plot => plot.closest('figure, section').querySelector('h2, h3').textContent)"""

# What leaves the screen sideways, is cut off by its own box, or doesn't fit in the menu. The contents bar scrolls.
CLIPPED = """() => {
    const parts = document.querySelectorAll('figure, svg.main-svg, .box, .line, table, td, dd, p, h1, h2, pre, select');
    const clipped = [...parts].filter(part => !part.closest('.away')).filter(part => {
        const box = part.getBoundingClientRect();
        const frame = (part.closest('figure') ?? document.body).getBoundingClientRect();
        const overflows = part instanceof HTMLElement && part.clientWidth && part.scrollWidth > part.clientWidth + 1;
        const sticksOut = box.left < frame.left - 1 || box.right > Math.min(innerWidth, frame.right + 1);
        return box.width && (sticksOut || overflows);
    }).map(part => part.outerHTML.slice(0, 80));
    const menu = document.getElementById('model'), ruler = document.createElement('canvas').getContext('2d');
    for (const option of menu?.options ?? []) {
        ruler.font = getComputedStyle(menu).font;
        if (ruler.measureText(option.text).width + 32 > menu.clientWidth) clipped.push(option.text);
    }
    return clipped;
}"""

CHOSEN = """() => {
    const chapter = document.querySelector('.chapter:not(.away)');
    const marked = (name) => chapter.querySelector(`[data-${name}][aria-current=true]`)?.dataset[name] ?? null;
    const shown = (selector) => chapter.querySelector(`${selector} h3`).textContent.split(':')[0];
    return [chapter.dataset.model, marked('line'), shown('.line-inspector'), shown('.inspector'), marked('node')];
}"""

# Writes a word at the top and at the bottom of every figure, without moving anything. Returns how many there are.
MARK_FIGURES = """() => {
    document.querySelectorAll('.mark').forEach(mark => mark.remove());
    const figures = document.querySelectorAll('figure, .attention');
    figures.forEach((figure, index) => {
        figure.style.position = 'relative';
        for (const side of ['top', 'bottom']) {
            const mark = Object.assign(document.createElement('span'), { className: 'mark' });
            mark.textContent = `${side}${index}mark`;
            mark.style.cssText = `position: absolute; right: 0; ${side}: 0; font: 5px/5px sans-serif`;
            figure.append(mark);
        }
    });
    return figures.length;
}"""


def sheets_of(pdf):
    text = subprocess.run(["pdftotext", "-raw", pdf, "-"], capture_output=True, text=True, check=True).stdout
    return [sheet for sheet in text.split("\f") if sheet.strip()]


def split_figures(sheets, n_figures):
    """Those whose two marks are not on one sheet, or not printed at all."""
    sheet_of = {
        mark: index for index, sheet in enumerate(sheets) for mark in re.findall(r"(?:top|bottom)\d+mark", sheet)
    }
    ends = [(sheet_of.get(f"top{index}mark"), sheet_of.get(f"bottom{index}mark")) for index in range(n_figures)]
    return [index for index, (top, bottom) in enumerate(ends) if top is None or top != bottom]
