# BERT-base on film reviews. With --truncation head, this is the well-known tutorial.
model_name_or_path: google-bert/bert-base-uncased
text_column_names: review
label_column_name: sentiment
validation_split_percentage: 20
max_seq_length: 64
pooling: last4
fit_head: false
word_path: false
per_device_train_batch_size: 16
num_train_epochs: 1
learning_rate: 2e-5
lr_scheduler_type: linear
warmup_steps: 0
max_grad_norm: 1.0
