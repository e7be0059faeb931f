rule find_seeds:
    """Find the seed masks, match their classes to the class registry, and add the corrections."""
    input:
        prompt_masks=paths.PROMPT_MASKS,
        superpixels=expand_shards(paths.SUPERPIXELS),
        features=expand_shards(paths.FEATURES),
    output:
        paths.SEEDS,
    log:
        "logs/find_seeds.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=2000,
        runtime=20,
    params:
        settings=declare_settings("k seed seeding auction plugins"),
    shell:
        "stage find_seeds {log} {params.settings:q}"


rule fit_models:
    """Score the previous auction round and, unless the objective has converged, fit the models to it."""
    input:
        seeds=paths.SEEDS,
        assignments=list_previous_assignments,
    output:
        convergence=paths.CONVERGENCE,
        models=paths.MODELS,
    log:
        "logs/fit_models/{round}.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=2000,
        runtime=scale_resource(20, 0.0001, whole_set=True),
    params:
        settings=declare_settings("seed auction outlines.descriptor plugins"),
    shell:
        "stage fit_models {log} {params.settings:q} --round {wildcards.round}"


rule assign_segments:
    """Auction each image's segments among the foregrounds. Rounds after convergence do nothing."""
    input:
        convergence=paths.CONVERGENCE,
        models=paths.MODELS,
        superpixels=paths.SUPERPIXELS,
        features=paths.FEATURES,
    output:
        paths.ASSIGNMENTS,
    log:
        "logs/assign_segments/{round}-{shard}.log",
    conda:
        CONDA_ENVIRONMENT
    threads: get_shard_threads
    resources:
        mem_mb=1000,
        runtime=scale_resource(5, 0.05),
    params:
        settings=declare_settings("auction outlines.descriptor plugins"),
    shell:
        "stage assign_segments {log} {params.settings:q} "
        "--shard {wildcards.shard} --round {wildcards.round} --threads {threads}"
