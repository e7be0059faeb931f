"""The sections of the configuration, as TypedDicts that stages can use without importing pydantic.

The fields are the keys of config.yaml, which describes each. Saved models store them under these names.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast

from annotated_types import Ge, Gt, Le, MinLen

from coseg.core.structures import MAX_CLASSES

PositiveCount = Annotated[int, Ge(1)]
IterationCount = Annotated[int, Ge(0), Le(100)]
ClassCount = Annotated[int, Ge(1), Le(MAX_CLASSES)]
Weight = Annotated[float, Ge(0), Le(1e6)]
MinScore = Annotated[float, Ge(0), Le(1)] | Literal["auto"]
MinArea = Annotated[int, Ge(0)]  # pixels
Detail = Literal["auto", "fast", "fine"]
TransferMethod = Literal["colour", "sift", "patches"]  # how a neighbour's mask becomes a group term


class Superpixels(TypedDict):
    """The parameters of SLIC and of the adjacency graph."""

    count: Annotated[int, Ge(1), Le(5000)]
    compactness: Annotated[float, Gt(0)]
    side: Annotated[int, Ge(16)]
    rho: Annotated[int, Ge(1), Le(50)]


class Features(TypedDict):
    """The feature types to extract, and the number of backbone patches per image."""

    kinds: list[Literal["dino", "sift_words", "dense_sift"]]
    patches: Annotated[int, Ge(16), Le(8192)]


class Seeding(TypedDict):
    """The initialisation of the label maps."""

    method: Literal["saliency", "diversity", "rectangle"]
    max_k: ClassCount
    sample: PositiveCount


class ModelChoice(TypedDict):
    """One foreground model of the ensemble, built in or a plug-in."""

    use: str
    weight: NotRequired[Weight]
    options: NotRequired[dict[str, Any]]


class Auction(TypedDict):
    """The parameters of Kim & Xing's loop."""

    rounds: IterationCount
    models: Annotated[list[ModelChoice], MinLen(1)]
    bundles: bool
    beam: Annotated[int, Ge(1), Le(100)]
    boundary_cost: Weight
    rarity_cost: Weight


class GroupLink(TypedDict):
    """An entry of M1 and M2: the group `helps` takes neighbours from the group `helper`."""

    helper: str
    helps: str
    by: NotRequired[TransferMethod]


class Groups(TypedDict):
    """The grouping of the images, and the links between the groups."""

    by: Literal["folders", "complexity", "none"]
    easy: str | None
    links: list[GroupLink] | None
    within: TransferMethod
    between: TransferMethod
    drop_noise: bool


class TermWeights(TypedDict, total=False):
    """One group's overrides of the weights in Meng, Cai & Li's equation 9."""

    alpha: Weight
    beta: Weight
    gamma: Weight


class Outlines(TypedDict):
    """The parameters of mask refinement, which is Meng, Cai & Li's loop."""

    rounds: IterationCount
    neighbours: Annotated[int, Ge(0), Le(20)]
    descriptor: Literal["colour", "token", "sift"]
    colour_model: Literal["histogram", "gmm"]
    colour_fits: IterationCount
    smoothness: Weight
    flat_boost: Weight
    cut_side: Annotated[int, Ge(16)]
    draft_side: Annotated[int, Ge(16)] | None
    evidence: Weight
    interior: Weight
    alpha: Weight
    beta: Weight
    gamma: Weight
    per_group: dict[str, TermWeights]


class Objects(TypedDict):
    """The parameters of instance detection."""

    find: bool
    auction: bool


class RunObjects(Objects):
    """The `objects` section of a run, which also says how to read its labels."""

    partial_labels: bool | Literal["auto"]


class Method(TypedDict):
    """All settings that affect an image's result once the classes are known. A saved model stores them."""

    preset: str
    detail: Detail
    seed: int
    working_side: int
    superpixels: Superpixels
    features: Features
    seeding: Seeding
    auction: Auction
    groups: Groups
    outlines: Outlines
    objects: Objects


def select_method(values: Mapping[str, Any]) -> Method:
    """Return those of the settings in `values` that belong to `Method`."""
    method = {key: value for key, value in values.items() if key in Method.__annotations__}
    if objects := method.get("objects"):
        method["objects"] = {key: value for key, value in objects.items() if key in Objects.__annotations__}
    return cast(Method, method)
