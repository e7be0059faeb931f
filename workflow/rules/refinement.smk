rule group_images:
    """Assign the images to groups, and link each group to its helper groups."""
    input:
        superpixels=expand_shards(paths.SUPERPIXELS),
    output:
        directory(paths.GROUPS),
    log:
        "logs/group_images.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=scale_resource(500, 0.002, whole_set=True),
        runtime=scale_resource(5, 0.0001, whole_set=True),
    params:
        settings=declare_settings("groups"),
    shell:
        "stage group_images {log} {params.settings:q}"


rule find_neighbours:
    """Find each foreground's nearest neighbours in other images."""
    input:
        estimates=list_all_estimates,
        groups=paths.GROUPS,
    output:
        directory(paths.NEIGHBOURS),
    log:
        "logs/find_neighbours/{round}.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=scale_resource(1000, 0.002, whole_set=True),
        runtime=scale_resource(5, 0.0005, whole_set=True),
    params:
        settings=declare_settings("outlines"),
        estimates_pattern=get_estimates_pattern,
    shell:
        "stage find_neighbours {log} {params.settings:q} "
        "--round {wildcards.round} --estimates={params.estimates_pattern:q}"


rule refine_masks:
    """Refine each image's mask by graph cut, with priors from its neighbours."""
    input:
        estimates=get_shard_estimates,
        neighbours=get_neighbours_directory,
        groups=paths.GROUPS,
        seeds=paths.SEEDS,
        superpixels=paths.SUPERPIXELS,
        features=paths.FEATURES,
    output:
        paths.REFINED_MASKS,
    log:
        "logs/refine_masks/{round}-{shard}.log",
    conda:
        CONDA_ENVIRONMENT
    threads: get_shard_threads
    resources:
        mem_mb=1500,
        runtime=scale_resource(5, 0.1),
    params:
        settings=declare_settings("outlines"),
        estimates_pattern=get_estimates_pattern,
    shell:
        "stage refine_masks {log} {params.settings:q} "
        "--shard {wildcards.shard} --round {wildcards.round} --threads {threads} "
        "--estimates={params.estimates_pattern:q}"
