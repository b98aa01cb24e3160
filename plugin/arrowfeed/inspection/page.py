"""A summary as one self-contained web page, without scripts. Every value goes through Jinja's escaping."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from arrowfeed.base.printable import printable
from arrowfeed.inspection.summary import Summary, shortened
from arrowfeed.prepare.report import Report


def as_page(summary: Summary, report: Report, *, title: str, piece_limit: int | None) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(
        number="{:,}".format,
        percent="{:.1%}".format,
        visible=lambda text: printable(text, keep="\n\t").replace("\n", "↵\n"),
        shortened=lambda text: shortened(text, piece_limit),
    )
    folder = files("arrowfeed.inspection")
    template = environment.from_string(folder.joinpath("page.jinja").read_text(encoding="utf-8"))
    style = folder.joinpath("page.css").read_text(encoding="utf-8")
    return template.render(summary, title=title, style=style, report_lines=report.lines())
