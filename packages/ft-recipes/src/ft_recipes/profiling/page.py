"""A profile as one self-contained HTML page."""

from ft_recipes.profiling import plot
from ft_recipes.profiling.report import Profile
from ft_recipes.profiling.tables import Table, footnotes, summary, tables
from ft_recipes.reporting.html import escape, page

_STYLE = """
.card { overflow-x: auto; }
.plot { min-width: 48rem; }
.rows td, .rows th { text-align: right; white-space: nowrap; }
.rows :is(td, th):first-child { text-align: left; }
.rows :is(td, th):last-child { text-align: left; white-space: normal; width: 45%; min-width: 18rem;
  padding: .3rem 0 .3rem .5rem; }
.rows td:last-child { font-size: 13px; padding-top: .4rem; }
.rows .not_applicable { color: var(--faint); }
.rows :is(.out_of_memory, .out_of_time, .failed) td div:first-child span { color: var(--series-4); }
.notes { margin-top: 1rem; font-size: 13px; }
"""


def as_html(profile: Profile) -> str:
    title = f"Profile of {profile.recipe}"
    parts = [
        f'<h1>{escape(title)}</h1><p class="faint">{escape(profile.model)}<br>{escape(summary(profile))}</p>'
    ]
    if picture := plot.plot(profile):
        parts.append(f'<figure class="card">{picture}</figure>')
    parts += map(_table, tables(profile))
    notes = "".join(f"<div>{escape(note)}</div>" for note in footnotes(profile))
    return page(title, "\n".join([*parts, f'<div class="notes faint">{notes}</div>']), _STYLE + plot.STYLE)


def _table(table: Table) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in [*table.header, "Details"])
    body = []
    for row, cells, details in table.lines:
        detail = "".join(
            f'<div><span class="faint">{escape(heading)}:</span> {escape(text)}</div>'
            for heading, text in details
        )
        figures = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        body.append(f'<tr class="{row.status}">{figures}<td>{detail}</td></tr>')
    return (
        f'<h2>{escape(table.title)}</h2><div class="card"><table class="rows"><thead><tr>{head}</tr></thead>'
        f"<tbody>{''.join(body)}</tbody></table></div>"
    )
