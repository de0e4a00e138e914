"""Printing scores."""

import json
import sys
from typing import Any


def print_notes(notes: list[str | None], style: str) -> None:
    """Under a table, in a way that does not spoil it for pasting."""
    for note in filter(None, notes):
        line = {"latex": f"% {note}", "markdown": f"\n{note}"}.get(style, note)
        print(line, file=sys.stderr if style == "csv" else sys.stdout)


def print_summary(summary: dict[str, Any], as_json: bool, style: str = "text") -> None:
    from avdialog.scoring.tables import blind_tables, render, score_table, whole_video_note

    if as_json:
        print(json.dumps(summary, indent=1))
        return
    print(render(score_table(summary), style))
    losses = ", ".join(
        f"{name} {summary[name]:.4g}" for name in ("gen_loss", "elbo_local", "elbo_global") if name in summary
    )
    print_notes([whole_video_note(summary), losses, f"Signature: {summary['signature']}"], style)
    for table in blind_tables(summary["blind"]) if "blind" in summary else []:
        print(f"\n{render(table, style)}")
