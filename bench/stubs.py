"""For a machine with neither weights nor voices: random weights of the real sizes, and noise for speech.

The models' configs and tokenizers must still be cached. Training costs about the same, and learns nothing.
"""

import numpy as np
import transformers

from hometune import common, hub

CHARACTERS_PER_SECOND = 15


def create_random_model(model_class, name, **_):
    model = model_class(model_class.config_class.from_pretrained(name))
    if model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model


def synthesize_noise(text, *prosody):
    rng = np.random.default_rng(int(common.compute_hash(text, *prosody), 16))
    return 0.1 * rng.standard_normal(len(text) * common.SAMPLE_RATE // CHARACTERS_PER_SECOND, np.float32)


def install_stubs():
    transformers.PreTrainedModel.from_pretrained = classmethod(create_random_model)
    hub.get_model_directory = lambda name, *_, **__: hub.download_files(name, hub.CONFIG_PATTERNS)
    common.list_voices = lambda *_, **__: [common.Voice("noise", str(index)) for index in range(15)]
    common.synthesize_speech = synthesize_noise
