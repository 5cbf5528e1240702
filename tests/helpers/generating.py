"""Greedy decoding in plain ONNX Runtime, written from the names in the files alone."""

import numpy as np
import onnxruntime as ort


class Generator:
    def __init__(self, path, encoder=None):
        self.decoder = ort.InferenceSession(path)
        self.encoder = encoder and ort.InferenceSession(encoder)

    def steps(self, prompt, start=None):
        """Each next token of every row. `start` is the first ids of an encoder's decoder."""
        feeds = {name: np.asarray(tensor) for name, tensor in prompt.items()}
        ids, mask = feeds.get("input_ids"), feeds.get("attention_mask")
        if self.encoder:
            own = {port.name: feeds[port.name] for port in self.encoder.get_inputs()}
            feeds["encoder_hidden_states"] = self.encoder.run(None, own)[0]
            feeds["encoder_attention_mask"], feeds["use_cache_branch"] = mask, np.array([False])
            ids, mask = np.asarray(start), np.ones_like(start)
        ports, outputs = self.decoder.get_inputs(), [o.name for o in self.decoder.get_outputs()]
        for port in (port for port in ports if port.name.startswith("past_key_values")):
            feeds[port.name] = np.zeros((len(ids), port.shape[1], 0, port.shape[3]), np.float32)
        while True:
            positions = (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
            feeds |= {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
            logits, *present = self.decoder.run(None, {p.name: feeds[p.name] for p in ports})
            for name, array in zip(outputs[1:], present, strict=True):
                feeds[name.replace("present", "past_key_values")] = array
            ids, feeds["use_cache_branch"] = logits[:, -1:].argmax(-1), np.array([True])
            mask = np.column_stack([mask, np.ones_like(ids)])
            yield ids[:, 0]

    def tokens(self, number, prompt, start=None):
        steps = self.steps(prompt, start)
        return np.column_stack([next(steps) for _ in range(number)])
