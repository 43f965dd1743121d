"""A sample of kernels, planned and compiled for each kind of card, and held to its limits."""

from cases import combinations

from numbasoftmax import lab
from numbasoftmax.gpu.planning.plan import CARDS

TARGETS = {f"sm_{card.capability[0]}{card.capability[1]}": card for card in CARDS.values()}
SAMPLE = {
    "narrow": ("softmax", (65536, 1000), "bfloat16"),
    "vocabulary": ("softmax", (2048, 50257), "float16"),
    "loss": ("cross_entropy_with_grad", (2048, 151936), "float16"),
    "wide": ("softmax", (256, 400_000), "float16"),
    "very wide": ("softmax", (4, 2**24), "float32"),
}
QUICK = {
    "sm_75": ("narrow", "vocabulary"),
    "sm_80": ("loss",),
    "sm_89": ("wide",),
    "sm_100": ("vocabulary",),
    "sm_120": ("loss",),
}
BUSY_THREADS = 512  # on an SM. Fewer cannot hide the latency of memory


@combinations("target name", QUICK, SAMPLE, quick=lambda target, name: name in QUICK[target])
def test_a_main_kernel_fits_its_card_and_does_not_spill(target, name):
    (operation, shape, dtype), card = SAMPLE[name], TARGETS[target]
    library = lab.library(operation=operation)
    for _, kernel in lab.inspect(library, shape=shape, dtype=dtype, architecture=target).iterrows():
        assert kernel["spilled bytes"] == 0
        assert kernel["shared bytes"] <= card.shared
        assert kernel["occupancy"] * card.architecture.threads >= BUSY_THREADS
