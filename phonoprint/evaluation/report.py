"""Self-contained HTML reports. All text is escaped; a page loads no resource and runs no script."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

lazy from matplotlib.figure import Figure

from phonoprint.errors import BadFile

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d5d9e0 }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #e4e7ec }
th:first-child, td:first-child { text-align: left }
figure { display: inline-block; margin: .5rem 1rem .5rem 0; vertical-align: top }
img { max-width: 100% }
figcaption, small { color: #596273; font-size: 13px }
figcaption { width: 0; min-width: 100% }
pre { background: #f5f6f8; padding: 1rem; overflow: auto; max-height: 30rem }
.shaded { margin: .35rem 0; overflow-wrap: anywhere }
.shaded span { padding: 1px 2px; border-radius: 3px; unicode-bidi: isolate }
.marked { text-decoration: underline 2px #1c2330; text-underline-offset: 3px }
"""


@dataclass(frozen=True)
class Table:
    """A table whose first column is left-aligned and whose other columns are right-aligned."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def format_lines(self) -> list[str]:
        """Return the table as aligned plain text."""
        rows = [self.header, *self.rows]
        first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return [
            "  ".join([name.ljust(first_width), *map(str.rjust, cells, widths, strict=True)])
            for name, *cells in rows
        ]

    def render_html(self) -> str:
        def render_row(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(render_row(cells, "td") for cells in self.rows)
        return f"<table>{render_row(self.header, 'th')}{body}</table>"


type _Figure = Figure  # a dataclass would resolve the bare name, and so import Matplotlib


@dataclass(frozen=True)
class Chart:
    """A Matplotlib figure, embedded as SVG."""

    figure: _Figure
    caption: str

    def render_html(self) -> str:
        image = BytesIO()
        self.figure.savefig(image, format="svg", metadata={"Date": None})
        source = f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
        caption = escape(self.caption)
        return (
            f'<figure><img src="{source}" alt="{caption}">'
            f"<figcaption>{caption}</figcaption></figure>"
        )


@dataclass(frozen=True)
class Listing:
    """Preformatted text."""

    text: str

    def render_html(self) -> str:
        return f"<pre>{escape(self.text)}</pre>"


class ShadedWord(NamedTuple):
    """A word with a colored background."""

    text: str
    shade: float  # from 0 (transparent) to 1
    is_underlined: bool
    tooltip: str


@dataclass(frozen=True)
class ShadedLine:
    """A labeled line of shaded words."""

    label: str
    words: Sequence[ShadedWord]

    def render_html(self) -> str:
        spans = " ".join(
            f'<span class="{"marked" if word.is_underlined else ""}" '
            f'title="{escape(word.tooltip)}" '
            f'style="background:rgba(240,110,40,{0.85 * word.shade:.2f})">'
            f"{escape(word.text)}</span>"
            for word in self.words
        )
        return f'<p class="shaded"><small>{escape(self.label)}</small> {spans}</p>'


Block = str | Table | Chart | Listing | ShadedLine


@dataclass(frozen=True)
class Section:
    """A heading and its content. A plain string is a paragraph."""

    title: str
    blocks: Sequence[Block]

    def render_html(self) -> str:
        parts = (
            f"<p>{escape(block)}</p>" if isinstance(block, str) else block.render_html()
            for block in self.blocks
        )
        return "\n".join([f"<h2>{escape(self.title)}</h2>", *parts])


def create_figure(width: float = 4.8, height: float = 3.8) -> Figure:
    """Return a headless figure, sized in inches. Two of the default size fit in one row."""
    return Figure(figsize=(width, height), layout="constrained")


def write_report(path: Path, title: str, sections: Sequence[Section]) -> None:
    """Write the page, or raise `BadFile`. A new file has mode 0600: it may quote calls."""
    page = "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(title)}</title><style>{_STYLE}</style></head>",
            f"<body><h1>{escape(title)}</h1>",
            *(section.render_html() for section in sections),
            "</body></html>\n",
        ]
    )
    try:
        path.touch(mode=0o600)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise BadFile(path, f"cannot write the report: {error.strerror}") from None
