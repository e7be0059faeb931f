rule index_images:
    """Build the proposal index of a shard's images."""
    input:
        features=paths.FEATURES,
        superpixels=paths.SUPERPIXELS,
        detection_networks=list_detection_networks,
    output:
        paths.INDEX,
    log:
        "logs/index_images/{shard}.log",
    conda:
        CONDA_ENVIRONMENT
    threads: get_full_size_threads
    resources:
        mem_mb=4000,
        runtime=scale_resource(5, 0.2),
    params:
        settings=declare_settings(
            "code_signature working_side features feature_weights_signatures sam_weights_signature weights "
            "detection_networks index_patch_count",
            is_independent=True,
        ),
    shell:
        "stage index_images {log} {params.settings:q} --shard {wildcards.shard} --threads {threads}"


rule fit_localiser:
    """Fit the dense head and the proposal scorer to the annotated images."""
    input:
        index=expand_shards(paths.INDEX),
        estimates=list_all_estimates,
    output:
        paths.LOCALISER,
        paths.ANNOTATION_REPORT,
    log:
        "logs/fit_localiser.log",
    conda:
        CONDA_ENVIRONMENT
    threads: get_full_size_threads
    resources:
        mem_mb=4000,
        runtime=30,
    params:
        settings=declare_settings(
            "instance_size detection_networks objects.partial_labels objects.auction seed"
        ),
        estimates_pattern=get_estimates_pattern,
    shell:
        "stage fit_localiser {log} {params.settings:q} --threads {threads} --estimates={params.estimates_pattern:q}"


rule select_proposals:
    """Score each image's proposals, select among them by auction, and compute the winners' crop embeddings."""
    input:
        index=paths.INDEX,
        localiser=paths.LOCALISER,
        annotation_report=paths.ANNOTATION_REPORT,
    output:
        paths.SELECTED_PROPOSALS,
    log:
        "logs/select_proposals/{shard}.log",
    conda:
        CONDA_ENVIRONMENT
    threads: get_full_size_threads
    resources:
        mem_mb=4000,
        runtime=scale_resource(5, 0.2),
    params:
        settings=declare_settings("detection_networks objects.auction"),
        estimates_pattern=get_estimates_pattern,
    shell:
        "stage select_proposals {log} {params.settings:q} "
        "--shard {wildcards.shard} --threads {threads} --estimates={params.estimates_pattern:q}"


rule fit_classifier:
    """Fit the classifier to the annotated instances' embeddings, then to the most confident winners'."""
    input:
        selected_proposals=expand_shards(paths.SELECTED_PROPOSALS),
    output:
        paths.CLASSIFIER,
    log:
        "logs/fit_classifier.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=2000,
        runtime=20,
    params:
        settings=declare_settings("code_signature"),
    shell:
        "stage fit_classifier {log} {params.settings:q}"


rule classify_instances:
    """Assign a class index and a score to each selected proposal."""
    input:
        selected_proposals=paths.SELECTED_PROPOSALS,
        classifier=paths.CLASSIFIER,
    output:
        paths.CLASSIFIED_INSTANCES,
    log:
        "logs/classify_instances/{shard}.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=1000,
        runtime=10,
    params:
        settings=declare_settings("code_signature"),
    shell:
        "stage classify_instances {log} {params.settings:q} --shard {wildcards.shard}"


rule split_regions:
    """Split the semantic masks into instances with SAM, in a run without annotated instances."""
    input:
        estimates=get_shard_estimates,
        detection_networks=list_detection_networks,
    output:
        paths.SPLIT_INSTANCES,
    log:
        "logs/split_regions/{shard}.log",
    conda:
        CONDA_ENVIRONMENT
    threads: get_full_size_threads
    resources:
        mem_mb=4000,
        runtime=scale_resource(5, 0.2),
    params:
        settings=declare_settings("objects.auction"),
        estimates_pattern=get_estimates_pattern,
    shell:
        "stage split_regions {log} {params.settings:q} "
        "--shard {wildcards.shard} --threads {threads} --estimates={params.estimates_pattern:q}"


rule apply_model:
    """Apply a saved model to a shard's images, in place of the auction, refinement and detection stages."""
    input:
        feature_networks=list_feature_networks,
        detection_networks=list_detection_networks,
        superpixels=paths.SUPERPIXELS,
        features=paths.FEATURES,
    output:
        paths.PREDICTIONS,
    log:
        "logs/apply_model/{shard}.log",
    conda:
        CONDA_ENVIRONMENT
    threads: get_inference_threads
    resources:
        mem_mb=4000,
        runtime=scale_resource(5, 0.2),
    params:
        settings=declare_settings("model_sha256 feature_networks detection_networks plugins"),
    shell:
        "stage apply_model {log} {params.settings:q} --shard {wildcards.shard} --threads {threads}"
