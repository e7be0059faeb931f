"""Each network's architecture and the source of its weights. Standard library only, for the Snakefile."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from coseg.errors import CosegError


@dataclass(frozen=True)
class NetworkSpec:
    name: str
    repository: str  # on Hugging Face
    revision: str
    sha256: str
    file_name: str  # its name in a `--weights` directory
    alternative: str  # tells the user how to run without this network

    @property
    def download_advice(self) -> str:
        return (
            f"download model.safetensors from https://huggingface.co/{self.repository}/tree/{self.revision}, "
            f"save it as {self.file_name} and pass its folder as --weights, or {self.alternative}"
        )

    def check_directory(self, directory: Path | None) -> None:
        """Raise CosegError if a weights `directory` is given and lacks this network's file."""
        if directory and not (directory / self.file_name).is_file():
            raise CosegError(f"{directory} has no {self.file_name}; {self.download_advice}")


@dataclass(frozen=True)
class TransformerSpec(NetworkSpec):
    """A vision transformer with a class token and registers."""

    embedding_width: int
    head_count: int
    block_count: int
    patch_stride: int  # the side of a patch, in pixels
    position_grid_side: int  # the side of the trained position grid
    prefix_token_count: int  # the class token and the registers, which precede the patch tokens
    salient_heads: tuple[int, ...]  # those whose class token attends to whole objects
    outlier_block: int  # its MLP makes a few huge activations, which 8 bits cannot hold beside the rest


DINO = TransformerSpec(
    name="dino",
    repository="facebook/dinov2-with-registers-small",
    revision="0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    sha256="78e7f952c5af83cf6da38f08ff52b062bbe00c1adf39c4c7e0361969f27abae7",
    file_name="model.safetensors",
    alternative="use --preset mfc or --preset multigroup, which need no weights",
    embedding_width=384,
    head_count=6,
    block_count=12,
    patch_stride=14,
    position_grid_side=37,
    prefix_token_count=5,
    salient_heads=(1, 2),
    outlier_block=4,
)
SAM = NetworkSpec(
    name="sam",
    repository="facebook/sam2.1-hiera-tiny",
    revision="de431c4043854a71d8101e17995dfe596bf101a5",
    sha256="48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
    file_name="sam2.1-hiera-tiny.safetensors",
    alternative="use --detail fast",
)
NETWORKS: dict[str, NetworkSpec] = {DINO.name: DINO, SAM.name: SAM}


def list_feature_networks(feature_kinds: Iterable[str]) -> list[NetworkSpec]:
    """Return the networks that the setting `features.kinds` needs."""
    return [NETWORKS[kind] for kind in feature_kinds if kind in NETWORKS]
