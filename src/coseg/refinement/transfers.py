"""The group terms of Meng, Cai & Li's equation 9: unary costs that are transferred from neighbours.

Every transfer function takes the `scene` to refine, its `previous_estimate`, the neighbouring foregrounds
(`sources`), and `class_indices`, which starts with the background. It returns
(len(class_indices), rows, columns) costs, at a resolution of its choice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from coseg.core import image_ops, settings
from coseg.core.scene import MaskEstimate, Scene
from coseg.core.structures import BACKGROUND
from coseg.models.gaussians import UNIFORM_LOG_DENSITY
from coseg.models.ridge import PatchTable, apply_coefficients, build_patch_features, fit_label_scores
from coseg.refinement.colour_models import compute_log_density, fit_class_gmm

COLOUR_TRANSFER_SIDE = 128  # the long side at which the neighbours' GMMs are evaluated
MAX_COLOUR_TRANSFER_COST = 3.0  # relative to the pixel's best class
MAX_SIFT_TRANSFER_COST = 1.0  # the magnitude that exact matches give, for or against a class
RIDGE_CLASS_BALANCE = 0.1
RIDGE_PENALTY = 2.0
BACKGROUND_PATCH_STRIDE = 3  # pure background patches are subsampled, and weighted up, by this factor


@dataclass(frozen=True)
class TransferSource:
    """A neighbouring foreground: the pixels of `class_index` in the `label_map` of another image."""

    scene: Scene
    label_map: np.ndarray
    class_index: int
    method: settings.TransferMethod
    is_same_group: bool  # as the image to refine, which selects the weight β rather than γ


def compute_patch_transfer_costs(
    scene: Scene,
    previous_estimate: MaskEstimate,
    sources: Sequence[TransferSource],
    class_indices: Sequence[int],
) -> np.ndarray:
    """Compute the default group term, by ridge regression on the patch features of `sources`.

    The cost of a class is low where a patch of `scene` is similar to the sources' patches of that class.
    """
    unique_sources = list({source.scene.key: source for source in sources}.values())
    patches = PatchTable([source.scene for source in unique_sources])
    class_fractions = patches.compute_fractions(
        [source.label_map for source in unique_sources], len(previous_estimate.scores)
    )
    is_sampled = np.arange(len(class_fractions)) % BACKGROUND_PATCH_STRIDE == 0
    weights = np.where(class_fractions[:, BACKGROUND] < 1, 1.0, BACKGROUND_PATCH_STRIDE * is_sampled)
    coefficients = fit_label_scores(
        patches.features, class_fractions, weights, RIDGE_CLASS_BALANCE, RIDGE_PENALTY
    )
    scores = apply_coefficients(build_patch_features(scene), coefficients[:, class_indices]).T
    # A class that is absent from all sources ties with the background.
    scores[class_fractions.sum(0)[class_indices] == 0] = scores[0]
    return -scores.reshape(len(class_indices), *scene.features["saliency"].shape)


def compute_colour_transfer_costs(
    scene: Scene,
    previous_estimate: MaskEstimate,
    sources: Sequence[TransferSource],
    class_indices: Sequence[int],
) -> np.ndarray:
    """Compute S of equation 4: −log of each pixel's mean density under the colour GMMs of `sources`.

    The background uses the sources' background GMMs together with that of `scene`. A class that is absent
    from all sources uses only the GMM of `scene`.
    """
    small_image = image_ops.resize_array(
        scene.image, image_ops.shrink_shape(scene.image.shape, COLOUR_TRANSFER_SIDE)
    )
    class_costs = []
    for class_index in class_indices:
        examples = {
            source.scene.key: (source.scene, source.label_map)
            for source in sources
            if class_index in (BACKGROUND, source.class_index)
        }
        if class_index == BACKGROUND or not examples:
            examples[scene.key] = scene, previous_estimate.mask
        gmms = [
            fit_class_gmm(example_scene, label_map, class_index)
            for example_scene, label_map in examples.values()
        ]
        density = np.mean([np.exp(compute_log_density(gmm, small_image)) for gmm in gmms], 0)
        # With the uniform density as a floor, a colour that no GMM covers has equal costs in all classes.
        class_costs.append(-np.log(density + np.float32(np.exp(UNIFORM_LOG_DENSITY))))
    costs = np.stack(class_costs)
    return np.minimum(costs - costs.min(0), MAX_COLOUR_TRANSFER_COST)


def compute_sift_transfer_costs(
    scene: Scene,
    previous_estimate: MaskEstimate,
    sources: Sequence[TransferSource],
    class_indices: Sequence[int],
) -> np.ndarray:
    """Compute S_m of equation 6, by warping the masks of `sources` onto `scene` along SIFT flow.

    The cost of a class is negative inside a warped mask and positive outside it, and its magnitude decays
    with the descriptor distance. It is zero for the background, and for a class absent from all sources.
    """
    # numba is slow to import, and the other transfer methods do not need it.
    from coseg.refinement.sift_flow import compute_sift_flow

    descriptors = scene.features["sift"]
    costs = np.zeros((len(class_indices), *descriptors.shape[:2]), np.float32)
    source_scenes = {source.scene.key: source.scene for source in sources}
    flows = {
        key: compute_sift_flow(descriptors, source_scene.features["sift"])
        for key, source_scene in source_scenes.items()
    }
    for class_costs, class_index in zip(costs, class_indices, strict=True):
        class_sources = [source for source in sources if source.class_index == class_index]
        for source in class_sources:
            flow = flows[source.scene.key]
            source_mask = (source.label_map == class_index).astype(np.float32)
            warped_mask = flow.warp_map(image_ops.resize_array(source_mask, descriptors.shape))
            confidence = np.exp(-flow.distances / max(float(flow.distances.mean()), 1.0))
            class_costs += MAX_SIFT_TRANSFER_COST * confidence * (1 - 2 * warped_mask) / len(class_sources)
    return costs


TransferFunction = Callable[[Scene, MaskEstimate, Sequence[TransferSource], Sequence[int]], np.ndarray]
TRANSFER_FUNCTIONS: dict[settings.TransferMethod, TransferFunction] = {
    "colour": compute_colour_transfer_costs,
    "sift": compute_sift_transfer_costs,
    "patches": compute_patch_transfer_costs,
}
