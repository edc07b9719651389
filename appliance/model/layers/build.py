"""Builds the layer that a block of the spec describes."""

from appliance.model.layers.attention import AttentionLayer
from appliance.model.layers.base import Layer
from appliance.model.layers.experts import ExpertsLayer, LatentExpertsLayer, ParallelLayer
from appliance.model.layers.layer_input import InputLayer, LayerEmbedding
from appliance.model.layers.mlp import MlpLayer
from appliance.model.layers.recurrent import RecurrentLayer
from appliance.model.workspace import Workspace
from appliance.spec import blocks


def build_layer(workspace: Workspace, spec: blocks.Body, inputs: LayerEmbedding | None) -> Layer:
    match spec:
        case blocks.AttentionSpec():
            return AttentionLayer(workspace, spec)
        case blocks.DeltaNetSpec() | blocks.MambaSpec():
            return RecurrentLayer(workspace, spec)
        case blocks.MlpSpec():
            return MlpLayer(workspace, spec)
        case blocks.ExpertsSpec():
            return (LatentExpertsLayer if spec.latent else ExpertsLayer)(workspace, spec)
        case blocks.ParallelSpec():
            return ParallelLayer(workspace, spec)
        case blocks.LayerInputSpec():
            assert inputs is not None
            return InputLayer(workspace, spec, inputs)
