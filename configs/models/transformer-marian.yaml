# transformer-small in the shape of OPUS-MT, so that it exports to transformers as a MarianMTModel.
extends: transformer-small
model:
  norm_position: post
  position_encoding_type: SinusoidalMarian
  mlp_activation_fn: silu
  add_qkvbias: true
  add_final_linear_bias: true
  add_ffnbias: true
