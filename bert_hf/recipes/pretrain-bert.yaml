# BERT-base as in Devlin et al., 2019: about 40 epochs of batches of 256, the first hundredth of them warm-up.
model_size: base
config_overrides:
  position_embedding_type: learned
  max_position_embeddings: 512
  type_vocab_size: 2
  layer_norm_eps: 1e-12
  pre_norm: false
  gated_feed_forward: false
  use_bias: true
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.1
tokenizer_type: wordpiece
vocab_size: 30522
lowercase: true
objective: mlm+nsp
max_seq_length: 512
mlm_probability: 0.15
muon: false
per_device_train_batch_size: 32
gradient_accumulation_steps: 8
num_train_epochs: 40
learning_rate: 1e-4
warmup_steps: 0.01
adam_beta2: 0.999
adam_epsilon: 1e-6
weight_decay: 0.01
