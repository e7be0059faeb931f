"""The instance detector. Its stages alternate between single images and the training set.

    image  get_index            patch features at the objects' scale, and proposals that need no annotation
    set    fit_localiser        the dense head and the proposal scorer; see `detector_training`
    image  select_proposals     more proposals from the dense head, all scores, the auction, and embeddings
    set    fit_classifier       an instance's class, from its embedding
    image  classify_instances   each winner's class and score, and the image's confidence

With no annotated instance to train on, `split_regions` replaces them all.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from coseg.core.instances import Instances
from coseg.core.masks import CroppedMask
from coseg.core.scene import MaskEstimate
from coseg.core.structures import ClassIndex
from coseg.features.backbones.protocols import Networks
from coseg.objects import classifier, embeddings, mask_refinement
from coseg.objects.box_to_mask import segment_annotation, transfer_box_masks
from coseg.objects.classifier import InstanceClassifier
from coseg.objects.components import estimate_confidence
from coseg.objects.dense_head import DenseHead, DensePrediction
from coseg.objects.inputs import DetectionInput, get_scene_features
from coseg.objects.proposal_features import describe_proposals, get_feature
from coseg.objects.proposal_index import ImageIndex, get_index
from coseg.objects.proposals import LOW_THRESHOLD, ScoreMaps, generate_proposals
from coseg.objects.scorer import DEFAULT_MAX_SUPPORT_COUNT, ProposalScorer, calibrate_scores
from coseg.objects.selection import MIN_BID_SCORE, compute_bids, find_conflicting, select_winners
from coseg.objects.semantic_evidence import MAX_BLEND_WEIGHT, SemanticEvidence, compute_trust
from coseg.objects.stage_results import (
    NO_INSTANCES,
    ClassExamples,
    Detections,
    NamedArrays,
    Selection,
)
from coseg.objects.tiled_predictor import TiledPredictor

MIN_EMBEDDED_SCORE = 0.15  # a winner with a lower score is classified by its `class_scores`, without a crop
MIN_SPLIT_SCORE = 0.1  # of a winner in `split_regions`
MIN_CONFIDENT_SCORE = 0.3  # of the instances from which an image's confidence is estimated


@dataclass(frozen=True)
class DetectorOptions:
    """The defaults are a run's. The review changes them, for speed and because it may add classes."""

    use_auction: bool = True  # or else selection is greedy
    seed: int = 0
    scores_by_semantic_mask: bool = True  # or else it only gives proposals, and the untrained classes
    min_proposal_score: float = 0.0  # of a winner
    max_support_count: int = DEFAULT_MAX_SUPPORT_COUNT
    rotation_count: int = 4  # the most quarter turns at which an annotated instance is embedded
    embeds_single_class: bool = False  # whether crops are embedded even with one class to choose from


@dataclass(frozen=True)
class DetectorState:
    """What the detector has been fitted to. A stage needs only its own part."""

    object_size: float | None = None  # a typical object's fraction of its image's side
    boundary_margin: float = 0.0  # pixels by which the drawn outlines extend beyond the objects' edges
    dense_head: DenseHead | None = None
    scorer: ProposalScorer | None = None
    classifier: InstanceClassifier | None = None

    def to_entries(self) -> dict[str, NamedArrays]:
        """Serialise the parts that are set, under their names in a saved model."""
        entries = {
            "scale": None
            if self.object_size is None
            else {"size": np.array(self.object_size), "margin": np.array(self.boundary_margin)},
            "places": self.dense_head.to_arrays() if self.dense_head else None,
            "scorer": self.scorer.to_arrays() if self.scorer else None,
            "classes": self.classifier.to_arrays() if self.classifier else None,
        }
        return {name: arrays for name, arrays in entries.items() if arrays is not None}

    @classmethod
    def from_entries(cls, entries: Mapping[str, NamedArrays]) -> Self:
        return cls(
            float(entries["scale"]["size"]) if "scale" in entries else None,
            float(entries["scale"]["margin"]) if "scale" in entries else 0.0,
            DenseHead.from_arrays(entries["places"]) if "places" in entries else None,
            ProposalScorer.from_arrays(entries["scorer"]) if "scorer" in entries else None,
            InstanceClassifier.from_arrays(entries["classes"]) if "classes" in entries else None,
        )


def _require_part[Part](part: Part | None, name: str) -> Part:
    if part is None:
        raise ValueError(f"this stage needs `DetectorState.{name}`, which is None; fit or load it first")
    return part


@dataclass(frozen=True)
class InstanceDetector:
    """Immutable, so threads may share it: fitting returns a detector with more `state`."""

    networks: Networks
    options: DetectorOptions = DetectorOptions()
    state: DetectorState = DetectorState()

    def detect_instances(self, detection_input: DetectionInput) -> Detections:
        """Run all per-image stages."""
        return self.classify_instances(self.select_proposals(detection_input))

    def get_index(self, detection_input: DetectionInput) -> ImageIndex:
        object_size = _require_part(self.state.object_size, "object_size")
        return get_index(detection_input.image, detection_input.scene, object_size, self.networks)

    def propose_instances(
        self, detection_input: DetectionInput, use_semantic_mask: bool = True
    ) -> tuple[Instances[ClassIndex], ScoreMaps]:
        """Return the image's described proposals, and the dense head's maps. No annotation is used."""
        head, index = _require_part(self.state.dense_head, "dense_head"), self.get_index(detection_input)
        if not use_semantic_mask:
            return self._describe_proposals(detection_input, index, head.predict_maps(index.patches), None)
        semantic_mask = detection_input.semantic_mask
        weight = MAX_BLEND_WEIGHT * self._compute_semantic_trust(detection_input)
        prediction = head.predict_maps(index.patches, semantic_mask, weight)
        return self._describe_proposals(detection_input, index, prediction, semantic_mask)

    def score_proposals(self, proposals: Instances[ClassIndex]) -> Instances[ClassIndex]:
        return _require_part(self.state.scorer, "scorer").score_proposals(proposals, self._is_untrained)

    def select_proposals(self, detection_input: DetectionInput) -> Selection:
        """Embed the image's annotated instances and, unless they are exhaustive, the auction's winners."""
        image, ground_truth = detection_input.image, detection_input.ground_truth
        annotated, prompt_masks, examples = NO_INSTANCES, NO_INSTANCES, None
        if ground_truth is not None:
            annotated = ground_truth
            if detection_input.has_prompts:
                annotated = prompt_masks = segment_annotation(detection_input, self.networks)
            examples = self.embed_examples(detection_input, annotated)
            if detection_input.is_exhaustive:
                return Selection(NO_INSTANCES, examples=examples, prompt_masks=prompt_masks)

        # From examples alone, the region segmenter has had no background to learn from.
        use_semantic_mask = not _require_part(self.state.dense_head, "dense_head").is_from_examples
        proposals, maps = self.propose_instances(detection_input, use_semantic_mask)
        proposals = self.score_proposals(proposals)
        annotated_masks = transfer_box_masks(annotated, annotated, maps.canvas_shape).masks
        if trust := use_semantic_mask * self._compute_semantic_trust(detection_input):
            evidence = SemanticEvidence.from_mask(detection_input.semantic_mask, maps.canvas_shape, trust)
            proposals = evidence.adjust_proposals(proposals[proposals.scores > MIN_BID_SCORE / 2])
            winners = evidence.adjust_winners(self.run_auction(proposals, maps.canvas, annotated_masks))
        else:
            winners = self.run_auction(proposals, maps.canvas, annotated_masks)
        is_embedded = (winners.scores >= MIN_EMBEDDED_SCORE) & self._embeds_crops
        crop_embeddings = embeddings.embed_instances(
            image, winners, self.networks.require_backbone(), is_embedded
        )
        winners = Instances(
            winners.image_shape,
            winners.masks,
            scores=winners.scores,
            class_scores=winners.class_scores,
            embeddings=crop_embeddings,
        )
        foreground = np.where(maps.foreground > LOW_THRESHOLD, maps.foreground, 0)
        confident_masks = [*annotated_masks, *winners[winners.scores >= MIN_CONFIDENT_SCORE].masks]
        covered_mass = sum(foreground[mask.roi][mask.pixels].sum() for mask in confident_masks)
        coverage = min(1.0, covered_mass / foreground.sum()) if foreground.any() else 1.0
        peak_score = np.clip(maps.foreground.max(), 0, 1)
        return Selection(winners, float(coverage), float(peak_score), examples, prompt_masks)

    def embed_examples(
        self,
        detection_input: DetectionInput,
        annotated: Instances[ClassIndex],
        known_embeddings: Sequence[np.ndarray | None] = (),
    ) -> ClassExamples:
        rotation_count = self.options.rotation_count if self._embeds_crops else 0
        return embeddings.embed_examples(
            detection_input.image,
            annotated,
            self.networks.require_backbone(),
            rotation_count,
            known_embeddings,
        )

    def run_auction(
        self,
        proposals: Instances[ClassIndex],
        canvas: np.ndarray,
        annotated_masks: Sequence[CroppedMask] = (),
    ) -> Instances[ClassIndex]:
        """Return the winners among scored `proposals`, best first. They avoid `annotated_masks`."""
        is_occupied = np.zeros(proposals.image_shape, bool)
        for mask in annotated_masks:
            is_occupied[mask.roi] |= mask.pixels
        proposals = proposals[proposals.scores >= self.options.min_proposal_score]
        proposals = proposals[~find_conflicting(proposals.masks, annotated_masks)]
        bids = compute_bids(proposals.masks, proposals.scores)
        winners = proposals[select_winners(proposals.masks, bids, self.options.use_auction)]
        winners = winners[np.argsort(-winners.scores, kind="stable")]
        refined_masks = [
            mask_refinement.refine_boundary(mask, canvas, is_coarse)
            for mask, is_coarse in zip(winners.masks, winners.is_coarse.tolist(), strict=True)
        ]
        visible_masks = mask_refinement.resolve_overlaps(refined_masks, is_occupied)
        masks = [
            mask_refinement.add_margin(mask, self.state.boundary_margin, is_occupied)
            for mask in visible_masks.values()
        ]
        return winners[list(visible_masks)].replace_masks(masks, winners.image_shape)

    def fit_classifier(self, selections: Iterable[Selection], class_count: int) -> Self:
        fitted = classifier.fit_classifier(selections, class_count)
        return replace(self, state=replace(self.state, classifier=fitted))

    def classify_instances(self, selection: Selection) -> Detections:
        """Give each winner a class, and a score that estimates the probability that it is right."""
        winners, instance_classifier = selection.winners, _require_part(self.state.classifier, "classifier")
        instances = Instances[ClassIndex](winners.image_shape, winners.masks)
        if winners:
            probabilities = instance_classifier.predict_probabilities(winners)
            class_indices = 1 + probabilities.argmax(1)
            typicality = instance_classifier.compute_typicality(winners, class_indices)
            scores = calibrate_scores(winners.scores * np.sqrt(typicality * probabilities.max(1)))
            instances = instances.replace_columns(categories=class_indices, scores=scores)
        if (is_confident := instances.scores >= MIN_CONFIDENT_SCORE).any():
            confidence = (instances.scores[is_confident].mean() * selection.coverage) ** 0.5
        else:  # finding nothing is only as credible as empty images are among the annotated ones
            confidence = instance_classifier.empty_image_prior * (1 - selection.peak_score)
        return Detections(instances, float(np.clip(confidence, 0, 1)), selection.prompt_masks)

    def split_regions(self, detection_input: DetectionInput, estimate: MaskEstimate) -> Detections:
        """Detect instances without any `state`: proposals are scored by their fit to the semantic mask."""
        scene, semantic_mask = detection_input.scene, detection_input.semantic_mask
        class_count = len(estimate.scores) - 1
        index = ImageIndex(get_scene_features(scene), Instances(scene.image.shape), None)
        prediction = DensePrediction.from_semantic_mask(semantic_mask, class_count, index.patches.grid_shape)
        proposals, maps = self._describe_proposals(detection_input, index, prediction, semantic_mask)
        proposals = ProposalScorer().score_proposals(proposals, np.ones(class_count, bool))
        # A region that is thinner than a patch has a low score, but is still part of the mask.
        scores = np.maximum(proposals.scores, MIN_SPLIT_SCORE * get_feature(proposals.features, "is_region"))
        winners = self.run_auction(
            proposals.replace_columns(scores=scores)[scores >= MIN_SPLIT_SCORE], maps.canvas
        )
        instances = Instances[ClassIndex](
            winners.image_shape,
            winners.masks,
            categories=1 + winners.class_scores.argmax(1),
            scores=winners.scores,
        )
        return Detections(instances, estimate_confidence(estimate, scene.features["saliency"])[0])

    @property
    def _is_untrained(self) -> np.ndarray:
        return _require_part(self.state.dense_head, "dense_head").is_untrained

    @property
    def _embeds_crops(self) -> bool:
        return self.options.embeds_single_class or len(self._is_untrained) > 1

    def _compute_semantic_trust(self, detection_input: DetectionInput) -> float:
        scene_side = detection_input.scene.features["saliency"].size ** 0.5
        object_size = _require_part(self.state.object_size, "object_size")
        return compute_trust(object_size * scene_side) if self.options.scores_by_semantic_mask else 0.0

    def _describe_proposals(
        self,
        detection_input: DetectionInput,
        index: ImageIndex,
        prediction: DensePrediction,
        semantic_mask: np.ndarray | None,
    ) -> tuple[Instances[ClassIndex], ScoreMaps]:
        segmenter, canvas_shape = self.networks.segmenter, index.proposals.image_shape
        image, scene_image = detection_input.image, detection_input.scene.image
        canvas = scene_image if scene_image.shape[:2] == canvas_shape else image.resize_to(canvas_shape)
        maps = ScoreMaps(canvas, prediction)
        predictor = TiledPredictor(segmenter, image, canvas_shape, maps.grid_shape) if segmenter else None
        proposals = generate_proposals(maps, index.proposals, semantic_mask, predictor)
        return describe_proposals(proposals, canvas, index.patches, prediction), maps
