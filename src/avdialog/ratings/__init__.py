"""People's ratings of answers: sheets to collect them on, and how well a metric agrees with them."""
