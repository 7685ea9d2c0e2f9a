"""The table of methods. What each is for comes from its class's docstring."""

from fastdg.methods import METHODS

ABSENT = "Not in DomainBed"
# Each one's source, and how it differs from DomainBed's.
ABOUT = {
    "erm": ("", ""),
    "matchdg": ("arXiv 2006.07500", ABSENT),
    "coral": ("arXiv 1607.01719", ""),
    "dann": ("arXiv 1505.07818", "Gradient reversal that ramps up, a normalised input and no gradient penalty"),
    "mixup": ("arXiv 1710.09412", "Each sample has its own weight, and a partner from any domain"),
    "lisa": ("arXiv 2201.00299", ABSENT),
    "irm": ("arXiv 1907.02893", "The whole domain's slope squared, or all pairs of samples, for two half-batches"),
    "ib-irm": ("arXiv 2106.06607", "As IRM, and both penalties start together"),
    "vrex": ("arXiv 2003.00688", "No penalty in the warm-up, where DomainBed's has the weight 1. The same in IRM"),
    "andmask": ("arXiv 2009.00329", ""),
    "fish": ("arXiv 2104.09937", ""),
    "c-mixup": ("arXiv 2210.05775", ABSENT),
    "groupdro": ("arXiv 1911.08731", "Groups may be pairs of class and domain"),
    "mmd": ("Li and others, CVPR 2018", ""),
    "cdann": ("Li and others, ECCV 2018", "No gradient penalty, and the run's optimiser serves both sides"),
    "mldg": ("arXiv 1710.03463", "The inner step has no weight decay"),
    "sagnet": ("arXiv 1910.11645", "One pass and one update for its three losses, not three of each"),
    "rsc": ("arXiv 2007.02454", ""),
    "sd": ("arXiv 2011.09468", ""),
    "fishr": ("arXiv 2109.02934", "In closed form. No moving average above 16 domains"),
    "selfreg": ("arXiv 2104.09841", "Its projector is at most 2,048 wide"),
    "eqrm": ("arXiv 2207.09944", "The rate does not change after the warm-up"),
    "miro": ("arXiv 2203.10789", f"{ABSENT}. The last features only, where the paper has each block's"),
    "mixstyle": ("arXiv 2104.02008", f"{ABSENT}. Partners are from the same rank and micro-batch"),
    "mcc": ("arXiv 1912.03699", f"{ABSENT}. Without unlabelled data it acts on the training batch"),
    "erm++": (
        "arXiv 2304.01973",
        "The head's phase is in epochs, and the mean is of the last three quarters of the steps",
    ),
    "dfr": (
        "arXiv 2204.02937",
        f"{ABSENT}. Groups are weighted under an L2 penalty, where the authors subsample under L1, and the "
        "samples are not the validation data",
    ),
    "jtt": (
        "arXiv 2107.09044",
        f"{ABSENT}. An epoch keeps its length. `upweight` is one more than the authors' `up_weight`",
    ),
    "ib-erm": ("arXiv 2106.06607", "The default weight is 0.1, for 100"),
    "sandmask": ("arXiv 2106.02266", "The default agreement is 0.5, since DomainBed's 1 masks everything"),
    "iga": ("arXiv 2008.01883", "The default weight is 0.1, for 1,000"),
    "trm": (
        "arXiv 2110.09940",
        "Each domain's head starts from the model's at every step. Two of DomainBed's updates in place, which "
        "change its series and its gradient, are not copied",
    ),
    "cad": ("arXiv 2201.00057", "A sample counts even if no other has its class"),
    "condcad": ("arXiv 2201.00057", ""),
    "transfer": ("arXiv 2106.03632", "One update for both terms, against an adversary for this batch and not the last"),
    "causirl-coral": ("arXiv 2206.11646", ""),
    "causirl-mmd": ("arXiv 2206.11646", ""),
    "rdm": ("arXiv 2310.18598", "The default weight is 1, for 5, and the rate does not change after the warm-up"),
    "adrmx": (
        "arXiv 2308.06624",
        "Linear heads, gradient reversal and the exact `supcon`. Every sample is remixed within its class, "
        "and the second featurizer ends in a new layer",
    ),
    "urm": ("TMLR 2024", "Only the discriminator sees the tanh, and the run's optimiser serves both"),
    "dial": (
        "arXiv 2104.00322",
        "From DomainLab. No random start, and the nudges add up, where DomainLab keeps only the last",
    ),
    "jigen": (
        "arXiv 1903.06864",
        "From DomainLab. As in the paper, shuffled images are not classified. Tiles are not cropped again",
    ),
    "diva": (
        "arXiv 1905.10427",
        "From DomainLab. The class's code is the features, the other two share an encoder, and the "
        "divergences are exact",
    ),
    "hduva": (
        "arXiv 2101.09436",
        "From DomainLab, whose code was not run beside it. The class's code starts with the logits",
    ),
}


def lines(costs: dict[str, float]) -> list[list[str]]:
    found = []
    for flag, kind in METHODS.items():
        purpose, (source, difference) = " ".join((kind.__doc__ or "").split("\n\n")[0].split()), ABOUT[flag]
        cost = "1" if flag == "erm" else f"{costs[flag]:.2f}" if flag in costs else "-"
        found.append([f"`{flag}`", purpose, ", ".join(kind.objectives), source, cost, difference])
    return found
