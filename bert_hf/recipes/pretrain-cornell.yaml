# A two-layer BERT on pairs of film dialog.
config_overrides:
  num_hidden_layers: 2
  hidden_size: 768
  num_attention_heads: 12
  intermediate_size: 3072
  position_embedding_type: sinusoidal
  type_vocab_size: 2
  pre_norm: false
  gated_feed_forward: false
  use_bias: true
  hidden_dropout_prob: 0.1
  attention_probs_dropout_prob: 0.1
tokenizer_type: wordpiece
vocab_size: 30000
lowercase: true
min_frequency: 5
limit_alphabet: 1000
objective: mlm+nsp
long_pairs: truncate
max_seq_length: 64
mlm_probability: 0.15
whole_word_mask: true
muon: false
per_device_train_batch_size: 32
num_train_epochs: 20
# width^-0.5 * min(step^-0.5, step * warmup^-1.5), which peaks at (768 * 10000)^-0.5
lr_scheduler_type: inverse_sqrt
learning_rate: 3.608439182435161e-4
warmup_steps: 10000
adam_beta2: 0.999
weight_decay: 0.01
