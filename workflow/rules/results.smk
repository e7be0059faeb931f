rule find_noise_and_neighbours:
    """Flag the noise images, and find each image's final neighbours."""
    input:
        estimates=list_all_estimates,
        groups=paths.GROUPS,
    output:
        directory(paths.NOISE_AND_NEIGHBOURS),
    log:
        "logs/find_noise_and_neighbours.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=scale_resource(1000, 0.002, whole_set=True),
        runtime=scale_resource(5, 0.0005, whole_set=True),
    params:
        settings=declare_settings("seed groups.drop_noise outlines.descriptor"),
        estimates_pattern=get_estimates_pattern,
    shell:
        "stage find_noise_and_neighbours {log} {params.settings:q} --estimates={params.estimates_pattern:q}"


rule assign_class_ids:
    """Map each class index to its persistent class id and its name."""
    input:
        noise_and_neighbours=paths.NOISE_AND_NEIGHBOURS,
    output:
        paths.CLASS_MAPPING,
    log:
        "logs/assign_class_ids.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=scale_resource(1000, 0.002, whole_set=True),
        runtime=scale_resource(5, 0.0005, whole_set=True),
    params:
        settings=declare_settings("k model_classes class_edits corrected_class_ids"),
        estimates_pattern=get_estimates_pattern,
    shell:
        "stage assign_class_ids {log} {params.settings:q} --estimates={params.estimates_pattern:q}"


rule save_model:
    """Save the model, which holds all that inference on new images needs."""
    input:
        class_mapping=paths.CLASS_MAPPING,
        feature_networks=list_feature_networks,
        detection_networks=list_detection_networks,
        detector_heads=list_detector_heads,
    output:
        paths.MODEL_RECORD,
    log:
        "logs/save_model.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=1000,
        runtime=20,
    params:
        settings=declare_settings(
            "model feature_networks detection_networks instance_size preset detail objects seed "
            "working_side superpixels features seeding auction groups outlines"
        ),
        estimates_pattern=get_estimates_pattern,
    shell:
        "stage save_model {log} {params.settings:q} --estimates={params.estimates_pattern:q}"


rule export_results:
    """Postprocess a shard's masks at full resolution, and write them with their cutouts and previews."""
    input:
        class_mapping=paths.CLASS_MAPPING,
        prompt_masks=paths.PROMPT_MASKS,
        instances=get_shard_instances,
    output:
        paths.EXPORT_RECORD,
    log:
        "logs/export_results/{shard}.log",
    conda:
        CONDA_ENVIRONMENT
    threads: get_full_size_threads
    resources:
        mem_mb=4000,
        runtime=scale_resource(5, 0.1),
    params:
        settings=declare_settings(
            "photos export detects_instances min_score min_area instance_size model_detects_instances"
        ),
        instances_pattern=get_instances_pattern,
        estimates_pattern=get_estimates_pattern,
    shell:
        "stage export_results {log} {params.settings:q} "
        "--shard {wildcards.shard} --threads {threads} "
        "--estimates={params.estimates_pattern:q} --instances={params.instances_pattern:q}"


rule write_report:
    """Write the tables, the provenance and the report."""
    input:
        export_and_model_records=expand_shards(paths.EXPORT_RECORD, paths.MODEL_RECORD),
    output:
        page=report(paths.REPORT, category="Results"),
        provenance=report(paths.PROVENANCE, category="Results"),
        summary=paths.SUMMARY,
    log:
        "logs/write_report.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=scale_resource(1000, 0.02, whole_set=True),
        runtime=scale_resource(10, 0.0005, whole_set=True),
    params:
        settings=declare_settings(
            "photos export auction.rounds model model_classes persistent_settings_sha256 "
            "correction_checksums_sha256 label_files_sha256 min_score instance_size model_detects_instances"
        ),
    shell:
        "stage write_report {log} {params.settings:q}"
