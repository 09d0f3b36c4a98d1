"""Keeps a report's sections as data, and renders them. All text passes through Jinja's escaping."""

import base64
import io
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from pyro_vbc.store import folder as store
from pyro_vbc.utils.files import to_json, write_whole
from pyro_vbc.utils.formatting import fraction

Element = dict[str, Any]
"""A block of a section, as JSON. Its "kind" is text, table, figure or gallery."""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Element] = field(default_factory=list)


def text(*sentences: str) -> Element:
    return {"kind": "text", "text": " ".join(filter(None, sentences))}


def table(header: list[str], rows: list[list[Any]], caption: str = "") -> Element:
    cells = [[fraction(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return {"kind": "table", "header": header, "rows": cells, "caption": caption}


def figure(plot: Figure, caption: str) -> Element:
    image_format = "png"
    buffer = io.BytesIO()
    with warnings.catch_warnings(record=True, action="always") as caught:
        plot.savefig(buffer, format=image_format, dpi=130, metadata={"Software": None})
        if any("Glyph" in str(warning.message) for warning in caught):
            # Matplotlib's font lacks some name's script. In an SVG the text is left to the browser's fonts.
            image_format = "svg"
            buffer = io.BytesIO()
            with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
                plot.savefig(buffer, format=image_format, dpi=130, metadata={"Date": None, "Creator": None})
    width = round(plot.get_figwidth() * 96)
    return {"kind": "figure", image_format: encoded(buffer), "caption": caption, "width": width}


def encoded(buffer: io.BytesIO) -> str:
    return base64.b64encode(buffer.getvalue()).decode()


def render(name: str, chapters: dict[str, Any], training: Section, alert: str) -> str:
    """The page's HTML. `chapters` holds the sections for each data set, and "" is the run's test rows."""
    environment = Environment(
        loader=PackageLoader("pyro_vbc.report", ""), autoescape=True, undefined=StrictUndefined
    )
    template = environment.get_template("report.html")
    return template.render(name=name, chapters=chapters, training=training, alert=alert)


def extend(
    folder: Path, sections: dict[str, Section], training: Section, chapter: str = "", alert: str = ""
) -> None:
    """Adds sections to the folder's report, replacing those of the same key, and writes the page again.

    `chapter` names the data if they are not the run's test rows. An `alert` stands above everything else.
    """
    saved = store.read_json(folder, store.REPORT_DATA) if (folder / store.REPORT_DATA).exists() else {"": {}}
    saved.setdefault(chapter, {}).update({key: asdict(section) for key, section in sections.items()})
    html = render(folder.resolve().name, saved, training, alert)
    write_whole(folder / store.REPORT_DATA, to_json(saved).encode())
    write_whole(folder / store.REPORT, html.encode(errors="backslashreplace"))
