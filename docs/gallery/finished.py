"""For each of architectures.py: its title, and the call that finishes its figure."""

FINISHED = {
    "whisper": (
        "Whisper",
        r"""whisper.draw(
    fit="slide", style="paper", direction="up", batch=False,
    labels={"input_features": "Log-mel spectrogram", "decoder_input_ids": "Tokens",
            "*.encoder.embed_positions": "Sinusoids", "logits": "Next token",
            "*.decoder.embed_positions": "Learned positions", "Encoder -> Decoder": "$K$, $V$"},
    hide="encoder_last_hidden_state",
)""",
    ),
    "detr": (
        "DETR",
        r"""detr.draw(
    fit="slide", style="paper", shapes=False, callouts="model.decoder.layers",
    labels={"Backbone": "ResNet-50", "model.position_embedding": "Positions",
            "model.encoder.layers": "Encoder block", "model.decoder.layers": "Decoder block",
            "query position embeddings": "Queries", "encoder_hidden_states": "Memory",
            "bbox_predictor": "Box head", "class_labels_classifier": "Class head",
            "pixel_values": "Image", "pred_boxes": "Boxes", "logits": "Classes"},
)""",
    ),
    "swin": (
        "Swin-T",
        r"""swin.draw(
    fit="slide", style="paper", batch=False,
    labels={"x": "Image", "features.0": "Patch embedding", "SwinTransformerBlock": "Swin block",
            "features.5.[024].attn": "W-MSA", "features.5.[135].attn": "SW-MSA"},
    colors={"features.5.*.attn": "#fbddb0", "Patch merging": "#f2dbe8"},
)""",
    ),
    "mamba": (
        "Mamba",
        r"""mamba.draw(
    fit="slide", style="paper", shapes=False, direction="up",
    labels={"*scan()": "Selective SSM, gated", "*.x_proj -> *scan()": "$B$, $C$",
            "*.mixer.mm -> *scan()": r"$\Delta$", "Neg -> *": "$A$",
            "SiLU -> *scan()": "$x$", "*.in_proj -> *scan()": "$z$"},
    colors={"*scan()": "#fbddb0"}, collapse="*scan()",
)""",
    ),
    "diffusion": (
        "A diffusion U-Net",
        r"""diffusion.draw(
    fit="slide", style="paper", batch=False,
    labels={"x": "$x_t$", "t": "$t$", "noise": r"$\epsilon_\theta(x_t, t)$", "out": "Output head"},
    groups={"Encoder": ["down"], "Decoder": ["up"]},
    colors={"time_embedding": "#fbddb0", "time_embedding -> *": "#b04a00"},
)""",
    ),
    "fpn": (
        "A detector with a feature pyramid",
        r"""fpn.draw(
    fit="slide", style="paper", batch=False, hide=["*.body.bn1", "*.body.relu"],
    labels={"*.extra_blocks": "MaxPool, /2", "cls_logits": "Classes", "bbox_regression": "Boxes",
            **{f"*.body.layer{n}": f"Stage $C_{n + 1}$" for n in range(1, 5)},
            **{f"*.layer_blocks.{n} -> head": f"$P_{n + 2}$" for n in range(4)},
            "*.extra_blocks -> head": "$P_6$"},
)""",
    ),
    "lora": (
        "LoRA on Llama",
        r"""lora.draw(
    fit="slide", style="paper", batch=False, focus="model.layers.0.self_attn",
    labels={"*.q_proj.base": "$W_0$", "*.q_proj.down": "$A$, rank 8", "*.q_proj.up": "$B$",
            "*.q_proj.mul": r"$\times \, \alpha / r$", "*rotary_pos_emb()": "RoPE"},
    callouts="*.q_proj", hide="position_embeddings",
)""",
    ),
    "vae": (
        "A variational autoencoder",
        r"""vae.draw(
    fit="slide", style="paper", hide=["mean", "log_var"], colors={"Reparameterization": "#faf4c4"},
    labels={"x": "$x$", "fc_mean": r"$\mu$", "fc_log_var": r"$\log \sigma^2$",
            "randn_like": r"$\epsilon \sim \mathcal{N}(0, I)$", "exp -> *": r"$\sigma$",
            "add -> decoder": "$z$", "reconstruction": r"$\hat{x}$"},
    groups={"Reparameterization": ["mul", "exp", "randn_like", "add"]},
)""",
    ),
}
