# Both loops on DINOv2 features: config.yaml as it stands.
{}
