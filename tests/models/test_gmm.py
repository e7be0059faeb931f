import numpy as np
import pytest
from models.synthetic_scenes import (
    BLUE,
    GREY,
    RED,
    make_label_map,
    make_scene,
    predict_label_map,
    render_image,
)
from scipy.stats import multivariate_normal

from coseg.core.scene import Example
from coseg.core.structures import UNKNOWN, Annotation
from coseg.errors import CosegError
from coseg.models.background_prior import BackgroundPriorModel
from coseg.models.gaussians import (
    UNIFORM_LOG_DENSITY,
    VARIANCE_REGULARISER,
    compute_log_likelihood,
    fit_gaussians,
)
from coseg.models.gmm import NATS_PER_UNIT_VALUE, ColourMixtureModel
from coseg.models.protocol import allocate_samples, build_training_label_map

GROUND_TRUTH = make_label_map(1, 2)
PARTIAL_GROUND_TRUTH = np.where(GROUND_TRUTH == 2, UNKNOWN, GROUND_TRUTH)
NO_BOXES = np.zeros((0, 5), np.int32)


def fit_model(training_map=GROUND_TRUTH, class_count=2, **options):
    model = ColourMixtureModel(**options)
    example = Example(make_scene(render_image(GROUND_TRUTH, 0)), training_map)
    model.fit([example], class_count, np.random.default_rng(0))
    return model


def test_fit_gaussians_recovers_two_correlated_components():
    rng = np.random.default_rng(0)
    covariance = np.array([[90, 60, 0], [60, 90, 20], [0, 20, 40]])
    clusters = [rng.multivariate_normal(mean, covariance, size) for mean, size in ((RED, 900), (BLUE, 300))]
    colours = np.concatenate(clusters)
    expected = np.zeros(len(colours))
    for cluster in clusters:
        regularised = np.cov(cluster.T, bias=True) + VARIANCE_REGULARISER * np.eye(3)
        density = multivariate_normal(cluster.mean(0), regularised).pdf(colours)
        expected += len(cluster) / len(colours) * density
    actual = compute_log_likelihood(fit_gaussians(colours, 2, rng), colours)
    np.testing.assert_allclose(actual, np.log(expected), atol=1e-3)


@pytest.mark.parametrize("colour_count", [0, 1, 50])
def test_fit_gaussians_accepts_empty_or_identical_colours(colour_count):
    parameters = fit_gaussians(np.full((colour_count, 3), 255, np.uint8), 5, np.random.default_rng(0))
    expected = -1.5 * np.log(2 * np.pi * VARIANCE_REGULARISER) if colour_count else UNIFORM_LOG_DENSITY
    assert compute_log_likelihood(parameters, np.full((1, 3), 255)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("class_indices", [(2, 1), (1, 1), ()])
def test_gmm_segments_new_image_with_any_class_subset(class_indices):
    expected = make_label_map(*class_indices)
    assert (predict_label_map(fit_model(), make_scene(render_image(expected, 1))) == expected).mean() > 0.98


def test_gmm_value_is_mean_log_likelihood_of_bundle():
    model, scene = fit_model(own_backdrop=0), make_scene(render_image(GROUND_TRUTH, 1))
    bundles = np.random.default_rng(0).random((4, len(scene.segments))) < 0.5
    for bundle, values in zip(bundles, model.value(scene, bundles), strict=True):
        colours = scene.image[bundle[scene.segments.index]]
        densities = np.exp([compute_log_likelihood(mixture, colours) for mixture in model.mixtures])
        expected = np.log(0.95 * densities + 0.05 * np.exp(UNIFORM_LOG_DENSITY)).mean(1)
        np.testing.assert_allclose(values * NATS_PER_UNIT_VALUE + UNIFORM_LOG_DENSITY, expected, atol=0.1)


def test_gmm_never_predicts_class_without_examples():
    model = fit_model(PARTIAL_GROUND_TRUTH, class_count=3)
    assert set(np.unique(predict_label_map(model, make_scene(render_image(GROUND_TRUTH, 1))))) == {0, 1}


def test_gmm_adapts_to_unseen_background_colour():
    expected = make_label_map(1)
    scene = make_scene(render_image(expected, 1, ((30, 50, 214), RED)))  # near the second foreground's blue
    assert (predict_label_map(fit_model(own_backdrop=0), scene) == 2).mean() > 0.5
    assert (predict_label_map(fit_model(), scene) == expected).mean() > 0.98


def test_gmm_is_deterministic_across_save_and_load():
    scene, loaded = make_scene(render_image(GROUND_TRUTH, 1)), ColourMixtureModel()
    loaded.load(fit_model().save())
    bundles = np.eye(len(scene.segments), dtype=bool)
    np.testing.assert_array_equal(loaded.value(scene, bundles), fit_model().value(scene, bundles))


@pytest.mark.parametrize("options", [{"components": 0}, {"outliers": 0}, {"own_backdrop": 2}])
def test_gmm_rejects_invalid_options(options):
    [(name, value)] = options.items()
    with pytest.raises(CosegError, match=f"{name} must be .*, got {value}"):
        ColourMixtureModel(**options)


def test_background_prior_model_separates_object_from_background():
    fitted, loaded = BackgroundPriorModel(), BackgroundPriorModel()
    fitted.fit([], 1, np.random.default_rng(0))
    loaded.load(fitted.save())
    expected = make_label_map(1)
    assert (
        predict_label_map(loaded, make_scene(render_image(expected, 0, (GREY, RED)))) == expected
    ).mean() > 0.98


def test_training_samples_prioritise_annotated_images():
    image = render_image(GROUND_TRUTH, 0)
    annotated_scene = make_scene(image, annotation=Annotation(PARTIAL_GROUND_TRUTH, NO_BOXES))
    annotated_example = Example(annotated_scene, np.full((2, 2), 3, np.uint8))
    examples = [annotated_example, *[Example(make_scene(image), GROUND_TRUTH)] * 9]
    areas, budgets = np.tile([0.5, 0], (10, 1)), np.full(2, 10_000)

    training_map = build_training_label_map(annotated_example, GROUND_TRUTH.shape)
    counts = allocate_samples(areas, examples, budgets, np.random.default_rng(0))

    np.testing.assert_array_equal(training_map, make_label_map(1, 3))
    assert counts.sum(0).tolist() == [10_000, 0]
    assert counts[0, 0] == pytest.approx(5000, rel=0.05)
