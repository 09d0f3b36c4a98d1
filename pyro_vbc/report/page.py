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


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Element] = field(default_factory=list)


def text(*sentences: str) -> Element:
    return {"kind": "text", "text": " ".join(filter(None, sentences))}


def table(header: list[str], rows: list[list[Any]], caption: str = "") -> Element:
    cells = [[fraction(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    return {"kind": "table", "header": header, "rows": cells, "caption": caption}


def figure(drawn: Figure, caption: str) -> Element:
    buffer, kind = io.BytesIO(), "png"
    with warnings.catch_warnings(record=True, action="always") as caught:
        drawn.savefig(buffer, format=kind, dpi=130, metadata={"Software": None})
        if any("Glyph" in str(warning.message) for warning in caught):
            # Matplotlib's font lacks some name's script. In an SVG the text is left to the browser's fonts.
            buffer, kind = io.BytesIO(), "svg"
            with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
                drawn.savefig(buffer, format=kind, dpi=130, metadata={"Date": None, "Creator": None})
    width = round(drawn.get_figwidth() * 96)
    return {"kind": "figure", kind: encoded(buffer), "caption": caption, "width": width}


def encoded(buffer: io.BytesIO) -> str:
    return base64.b64encode(buffer.getvalue()).decode()


def extend(
    folder: Path, sections: dict[str, Section], training: Section, chapter: str = "", alert: str = ""
) -> None:
    """Adds sections, or replaces those of the same key. A `chapter` holds other data than the run's own.

    An `alert` stands above everything else.
    """
    saved = store.read_json(folder, store.REPORT_DATA) if (folder / store.REPORT_DATA).exists() else {"": {}}
    saved.setdefault(chapter, {}).update({key: asdict(section) for key, section in sections.items()})
    environment = Environment(
        loader=PackageLoader("pyro_vbc.report", ""), autoescape=True, undefined=StrictUndefined
    )
    html = environment.get_template("report.html").render(
        name=folder.resolve().name, chapters=saved, training=training, alert=alert
    )
    write_whole(folder / store.REPORT_DATA, to_json(saved).encode())
    write_whole(folder / store.REPORT, html.encode(errors="backslashreplace"))
