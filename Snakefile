from snakemake.utils import min_version

min_version("9.27")


# The run's context, and the functions that compute the rules' inputs, settings and resources.
include: "workflow/rules/common.smk"


workdir: context.config.out


rule all:
    input:
        PLAN,
        paths.REPORT,
        paths.PROVENANCE,
        paths.SUMMARY,


# The rules follow in execution order, which is that of coseg.runner.stages.STAGES.
# A changed setting invalidates the first rule that reads it, and the rules after it.


# Scan the inputs, build the networks, and extract each image's superpixels and features.
include: "workflow/rules/features.smk"
# Find the seeds, then alternate between fitting the class models and assigning segments (Kim & Xing).
include: "workflow/rules/auction.smk"
# Group the images, and refine each mask by graph cut with its neighbours (Meng, Cai & Li).
include: "workflow/rules/refinement.smk"
# Detect instances: generate, score, select and classify proposals. Or apply a saved model.
include: "workflow/rules/objects.smk"
# Assign the class ids, then write the model, the exports and the report.
include: "workflow/rules/results.smk"


register_rules(workflow.rules)
