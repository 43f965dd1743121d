"""One colour a contender, in every figure."""

from zlib import crc32

COLOURS = {
    "numbasoftmax": "#0b5cad",
    "numbasoftmax in place": "#56b4e9",
    "copy": "#555555",
    "PyTorch": "#d55e00",
    "torch.compile": "#e6b400",
    "cuDNN": "#009e73",
    "Liger": "#cc79a7",
    "PyG": "#7b4fb3",
    "PyTorch loop": "#8c3b00",
    "PyTorch padded": "#f2a16b",
    "NumPy reduceat": "#8a9a1b",
    "ONNX Runtime": "#1b9aa0",
    "JAX": "#a23b72",
    "SciPy": "#999999",
    "TRL": "#117733",
    "entmax": "#882255",
    "F.linear_cross_entropy": "#8c3b00",
    "plain loop": "#8a9a1b",
    "products alone": "#555555",
    "bare autograd.Function": "#999999",
}
_SPARE = ("#332288", "#88ccee", "#44aa99", "#117733", "#999933", "#cc6677", "#882255", "#aa4499")


def colour(contender: str) -> str:
    """Its entry in `COLOURS`, which other modules may add to; else one that its name picks."""
    return COLOURS.get(contender) or _SPARE[crc32(contender.encode()) % len(_SPARE)]
