checkpoint scan_inputs:
    """Read the images, labels and corrections, form the shards, and remove outdated artifacts."""
    output:
        plan=PLAN,
        manifest=paths.MANIFEST,
        labels=paths.LABELS,
        corrections=paths.RASTERISED_CORRECTIONS,
    log:
        "logs/scan_inputs.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=4000,
        runtime=1440,
    shell:
        "stage scan_inputs {log} {{}}"


rule build_network:
    """Download a network's weights, and build its ONNX graphs."""
    input:
        plan=get_plan_file,
    output:
        paths.NETWORK,
    log:
        "logs/build_network/{network}.log",
    localrule: True  # cluster nodes may be offline
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=1000,
        runtime=60,
    params:
        settings=declare_settings(
            "extraction_signature weights feature_weights_signatures sam_weights_signature",
            is_independent=True,
        ),
    shell:
        "stage build_network {log} {params.settings:q} --network {wildcards.network}"


rule compute_superpixels:
    """Oversegment a shard's images, and build their adjacency graphs."""
    input:
        plan=get_plan_file,
    output:
        paths.SUPERPIXELS,
    log:
        "logs/compute_superpixels/{shard}.log",
    conda:
        CONDA_ENVIRONMENT
    threads: get_shard_threads
    resources:
        mem_mb=2000,
        runtime=scale_resource(5, 0.05),
    params:
        settings=declare_settings("extraction_signature working_side superpixels", is_independent=True),
    shell:
        "stage compute_superpixels {log} {params.settings:q} --shard {wildcards.shard} --threads {threads}"


rule extract_features:
    """Extract the features that `features.kinds` lists from a shard's images."""
    input:
        plan=get_plan_file,
        feature_networks=list_feature_networks,
    output:
        paths.FEATURES,
    log:
        "logs/extract_features/{shard}.log",
    conda:
        CONDA_ENVIRONMENT
    threads: get_shard_threads
    resources:
        mem_mb=2000,
        runtime=scale_resource(5, 0.1),
    params:
        settings=declare_settings(
            "extraction_signature working_side features feature_weights_signatures", is_independent=True
        ),
    shell:
        "stage extract_features {log} {params.settings:q} --shard {wildcards.shard} --threads {threads}"


rule segment_prompts:
    """Segment the point prompts of the labels, and the box and point prompts of the corrections."""
    input:
        superpixels=expand_shards(paths.SUPERPIXELS),
        features=expand_shards(paths.FEATURES),
    output:
        paths.PROMPT_MASKS,
    log:
        "logs/segment_prompts.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=1000,
        runtime=60,
    params:
        settings=declare_settings("code_signature images_sha256 labels_sha256 corrections_sha256"),
    shell:
        "stage segment_prompts {log} {params.settings:q}"
