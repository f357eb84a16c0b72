"""The constants of the method, which the back ends share."""

from workbench.kernels.logp.problem import Problem

# Token v is in part v % PARTS. Each part meets its own rounding of the hidden states, and their errors cancel.
PARTS = 8
LARGEST_HEAD = 1 << 21, 16_384  # tokens and channels: a program holds a row's tiles, or its channels
SMALLEST_HEAD = 16_384, 512  # below either, the exact kernels are faster
SAMPLE = 256  # rows of the head that stand for all, in its mean and spread
COMMON = 32  # the first 1 / COMMON of a vocabulary holds the frequent tokens
HIDDEN_TOP = 384.0  # what a row's largest value is scaled to
LARGEST = 448.0  # in e4m3
GOLDEN = 0.6180339887  # its multiples spread evenly, however many are taken
STEP = 0.8  # bits between the levels of a saved logit. A finer one would reach less far, which costs more
# In steps: what that rounding adds to a mass on average, by log2(sinh(a) / a) with a = STEP ln(2) / 2.
STEP_BIAS = 0.023
LEAN = 4 / 3  # the most that a token's gradient is corrected by: see head.py
MASKED = -1e30  # stands for -inf where that would make a NaN

# A logit's standard error is NOISE times the root sum of squares of its products: 2.65% for a rounding to nearest of
# the head, and twice that variance for the hidden states' dither. FLOOR, in nats, is the rounding of the gradient.
NOISE, FLOOR = 0.046, 0.04
SHARED = 0.03  # the share of that error that is taken to be the same for all of a row's tail
# Noise adds half its variance to the tail's mass, and keeping the tokens that it lifts over the threshold takes that
# away again: so it does if the nat above the threshold has 1 / GAP to 1 times the tail's mass. With less, the tail lies
# beneath a gap. It may then be copies of the worst token, which share CROWDED more of their error.
GAP, CROWDED = 3.0, 0.05
# If the nat below the threshold has more than CUT of the tail's mass, the threshold cuts through a crowd, and leaves in
# the tail those that noise has lowered. Each further share of that mass makes SELECTED times its error shared.
CUT, SELECTED = 0.65, 4.0
BF16_ERROR = 2**-7 / 12**0.5  # of a logit that is rounded to bf16, over the power of two below it

AIM = 0.11  # a token is kept if its own error would pass this share of the whole row's error in bf16
HEAVIEST = 2**-7  # or if it has this share of the mass beside the target's
REACH = 3.0  # or if it is within this many of the worst token's standard errors of the best
LIMIT = 0.7  # the threshold falls a nat at a time while the predicted error passes this share of bf16's
FINER_LIMIT = 0.45  # or this share, for the gradients and the entropy
TRIES = 4  # the row is computed exactly after so many thresholds
CAPACITY = 512  # or if it keeps more tokens than this, with its target

# A row's verdict: screened; exact in its entropy and gradients; or exact in everything.
SCREENED, ONLY_LOGP, EXACT = range(3)
# A row's summary: the verdict; the kept tokens' count; and a bound on the other logits, with their sums against it;
# and the row's packed position, as an integer.
SUMMARY = 8
VERDICT, COUNT, CEILING, TOTAL, MOMENT, POSITION = range(6)
CODE_LINE = 128  # bytes; each row of FP8 codes starts on one
RECORD, FRAME = 16, 5  # a row's floats in tiles.py, and a channel's in frame.py


def finer(p: Problem) -> tuple[float, float]:
    """For all but `logp`: the nats by which the aim falls, and the limit. A split head's ranks merge those results."""
    if not (p.entropy or p.differentiable or p.group is not None):
        return 0.0, LIMIT
    return 2.0 if p.entropy else 1.0, FINER_LIMIT
