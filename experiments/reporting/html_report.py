"""Renders a certification as one self-contained HTML page."""

import base64
import io

import jinja2

from certify.result_file import Result
from experiments.configs.fields import flatten_config
from experiments.reporting import plots, text

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("experiments.reporting", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def render_report(result: Result) -> str:
    plots.plot_bounds(result).savefig(image := io.BytesIO(), format="png", dpi=110)
    plot, settings = base64.b64encode(image.getvalue()).decode(), flatten_config(result["config"])
    template = _TEMPLATES.get_template("report.html.jinja")
    return template.render(result=result, text=text, plot=plot, settings=settings)
