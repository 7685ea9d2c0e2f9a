"""A pretrained GPT-2 that predicts each next token.

fastdg train --data wilds:py150 --backbone examples/nets/language.py --batch-size 6
"""

from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

NAME = "microsoft/CodeGPT-small-py"  # whose tokens py150 is stored in


class LanguageModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.body, self.head, self.width = model.base_model, model.get_output_embeddings(), model.config.hidden_size

    def forward(self, tokens):
        return self.body(tokens, use_cache=False).last_hidden_state


def build_feat_extract_net(dim_y, remove_last_layer, pretrained=True):
    if pretrained:
        model = AutoModelForCausalLM.from_pretrained(NAME)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME))
    model.resize_token_embeddings(dim_y, mean_resizing=False)
    return LanguageModel(model).train()
