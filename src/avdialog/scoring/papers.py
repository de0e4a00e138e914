"""Published results, × 100: from the tables of the MST-MIXER paper, and the last row from the V2Dial paper."""

_METRICS = ["Bleu_4", "METEOR", "ROUGE_L", "CIDEr"]
_EDITIONS = ["dstc7", "dstc8", "dstc10"]

_ROWS: dict[str, list[list[float | None]]] = {
    "Official baseline (Hori et al., 2019)": [[30.5, 21.7, 48.1, 73.3], [28.9, 21.0, 48.0, 65.1]],
    "DSTC10 baseline (Shah et al., 2022)": [
        [40.6, 26.2, 55.4, 107.9],
        [39.4, 25.0, 54.5, 99.7],
        [24.7, 19.1, 43.7, 56.6],
    ],
    "MTN (2019)": [[39.2, 26.9, 55.9, 106.6]],
    "BiST (2020)": [[42.9, 28.4, 58.1, 119.2], [37.6, 27.3, 56.3, 101.7]],
    "RLM (2021)": [[45.9, 29.4, 60.6, 130.8], [44.5, 28.6, 59.8, 124.0]],
    "MST-MIXER, bart-base (2024)": [[39.8, None, 60.0, 113.9], [40.1, None, 55.4, 110.2]],
    "MST-MIXER (2024)": [[47.6, 31.3, 62.5, 138.8], [47.7, 30.6, 62.4, 135.4], [40.0, 25.7, 54.5, 99.8]],
    "V2Dial (2025)": [[47.4, 31.2, 62.3, 139.8], [47.5, 30.4, 62.1, 135.7], [40.3, 26.0, 55.4, 103.3]],
}


def published_scores(benchmark: str) -> dict[str, dict[str, float]]:
    """Each system's scores on the official scale."""
    if benchmark == "nextqa":
        return {"MST-MIXER (2024), test split": {"WUPS": 0.2950}}
    return {
        system: {metric: value / 100 for metric, value in zip(_METRICS, values, strict=True) if value is not None}
        for system, editions in _ROWS.items()
        for edition, values in zip(_EDITIONS, editions, strict=False)
        if edition == benchmark
    }
