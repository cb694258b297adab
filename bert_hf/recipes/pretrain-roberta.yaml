# A six-layer RoBERTa on a corpus with a sample a line.
config_overrides:
  num_hidden_layers: 6
  hidden_size: 768
  num_attention_heads: 12
  intermediate_size: 3072
  position_embedding_type: learned
  type_vocab_size: 1
  pre_norm: false
  gated_feed_forward: false
  use_bias: true
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.1
tokenizer_type: bpe
vocab_size: 30522
lowercase: false
objective: mlm
max_seq_length: 512
mlm_probability: 0.15
muon: false
per_device_train_batch_size: 16
num_train_epochs: 2
learning_rate: 1e-4
warmup_steps: 0.06
adam_epsilon: 1e-6
weight_decay: 0.01
