"""The libraries of the one fork server that all tests of Lightning and Hugging Face share."""

FRAMEWORKS = (
    "torch",
    "torch._dynamo",
    "lightning",
    "sklearn.datasets",
    "transformers.Trainer",
    "transformers.ViTForImageClassification",
)
