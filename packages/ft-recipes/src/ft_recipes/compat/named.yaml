# The hyper-parameters of torchtune 0.6.1's configs, which a test compares with its wheel. A config has the
# settings of all, then of its method, then of each word in its name, then of its group.

keys:
  batch: batch_size
  accumulation: gradient_accumulation_steps
  lr: optimizer.lr
  decay: optimizer.weight_decay
  warmup: lr_scheduler.num_warmup_steps
  rank: model.lora_rank
  alpha: model.lora_alpha
  checkpointing: enable_activation_checkpointing
  offloading: enable_activation_offloading
  in_backward: optimizer_in_bwd
  optimizer: optimizer._component_
  data: dataset._component_
  length: tokenizer.max_seq_len
  head: model.apply_lora_to_output

values:
  adamw: torch.optim.AdamW
  paged: bitsandbytes.optim.PagedAdamW
  paged_8bit: bitsandbytes.optim.PagedAdamW8bit
  alpaca: torchtune.datasets.alpaca_dataset
  cleaned: torchtune.datasets.alpaca_cleaned_dataset
  cauldron: torchtune.datasets.multimodal.the_cauldron_dataset
  stack_exchange: torchtune.datasets.stack_exchange_paired_dataset

methods:
  all: batch=2 accumulation=8 epochs=1 optimizer=adamw checkpointing=true offloading=false compile=false
    device=cuda dtype=bf16
  full: lr=2e-5 accumulation=1 data=alpaca in_backward=false
  lora: lr=3e-4 warmup=100 data=cleaned rank=8 alpha=16 model.lora_attn_modules=[q_proj,v_proj,output_proj]
    model.apply_lora_to_mlp=true

words:
  dora: model.use_dora=true
  qdora: model.quantize_base=true
  low_memory: optimizer=paged in_backward=true offloading=true
  gemma: data=alpaca
  vision: accumulation=8 data=cauldron dataset.subset=ocrvqa clip_grad_norm=1.0 length=8192
  qat: quantizer._component_=torchtune.training.quantization.Int8DynActInt4WeightQATQuantizer
  KD: checkpointing=false kd_ratio=0.5 kd_loss._component_=torchtune.modules.loss.ForwardKLLoss
  dpo: batch=4 accumulation=8 lr=5e-4 decay=0.05 data=stack_exchange length=1024 max_steps_per_epoch=1000
    loss._component_=torchtune.rlhf.loss.DPOLoss

configs:
  - names: [code_llama2/7B_full_low_memory, code_llama2/7B_lora_single_device,
      code_llama2/7B_qlora_single_device, gemma/2B_full, gemma2/2B_full, llama2/13B_full,
      llama2/13B_qlora_single_device, llama2/7B_full, llama2/7B_lora_dpo, llama2/7B_lora_dpo_single_device,
      llama2/7B_lora_single_device, llama2/7B_qat_full, llama2/7B_qlora, llama2/7B_qlora_single_device,
      llama3/8B_dora_single_device, llama3/8B_full, llama3/8B_lora_single_device, llama3/8B_qat_full,
      llama3/8B_qdora_single_device, llama3/8B_qlora_single_device, llama3_1/8B_full, llama3_1/8B_lora_dpo,
      llama3_1/8B_lora_dpo_single_device, llama3_1/8B_lora_single_device, llama3_1/8B_qlora_single_device,
      llama3_2_vision/11B_full, llama3_2_vision/90B_full, phi3/mini_lora_single_device,
      phi3/mini_qlora_single_device, phi4/14B_lora_single_device, phi4/14B_qlora_single_device,
      qwen2/7B_lora_single_device, qwen2_5/14B_lora_single_device, qwen2_5/3B_lora_single_device,
      qwen2_5/7B_lora_single_device]
  - names: [gemma/2B_lora, gemma/7B_lora, gemma2/27B_lora, gemma2/2B_lora, gemma2/9B_lora]
    set: batch=4 accumulation=1 lr=2e-5 warmup=10 rank=64 alpha=128
  - names: [gemma/2B_lora_single_device, gemma/2B_qlora_single_device, gemma/7B_qlora_single_device,
      gemma2/27B_qlora_single_device, gemma2/2B_qlora_single_device, gemma2/9B_qlora_single_device]
    set: batch=4 lr=2e-5 warmup=10 rank=64 alpha=128
  - names: [gemma/7B_full, gemma2/27B_full, gemma2/9B_full]
    set: batch=1
  - names: [gemma/7B_lora_single_device, gemma2/9B_lora_single_device]
    set: batch=8 lr=5e-5 warmup=10
  - names: [gemma2/27B_lora_single_device]
    set: lr=5e-5 warmup=10
  - names: [gemma2/2B_lora_single_device]
    set: batch=8 lr=2e-5 warmup=10 rank=64 alpha=128
  - names: [llama2/13B_lora]
    set: lr=2e-4 checkpointing=false head=true
  - names: [llama2/70B_lora, llama2/70B_qlora, llama3/70B_lora, llama3_1/70B_lora, llama3_3/70B_lora,
      llama3_3/70B_qlora]
    set: accumulation=1 rank=16 alpha=32 data=alpaca
  - names: [llama2/7B_full_low_memory]
    set: lr=1e-5 warmup=100
  - names: [llama2/7B_lora, llama3/8B_lora, llama3/8B_qat_lora, llama3_1/8B_lora, llama3_1/8B_qat_lora,
      phi3/mini_lora, phi4/14B_lora, qwen2/7B_lora, qwen2_5/32B_lora, qwen2_5/3B_lora, qwen2_5/7B_lora]
    set: checkpointing=false
  - names: [llama3/70B_full, llama3_1/70B_full, llama3_3/70B_full]
    set: fsdp_cpu_offload=true
  - names: [llama3/8B_dora]
    set: accumulation=1 checkpointing=false
  - names: [llama3/8B_full_single_device]
    set: lr=1e-5 warmup=100 in_backward=true optimizer=paged_8bit
  - names: [llama3_1/405B_qlora]
    set: batch=1 rank=16 alpha=32 data=alpaca
  - names: [llama3_1/8B_full_dpo]
    set: lr=2e-5 warmup=20 loss.beta=0.05
  - names: [llama3_1/8B_full_single_device]
    set: in_backward=true optimizer=paged_8bit
  - names: [llama3_2/1B_full]
    set: batch=4 accumulation=8 checkpointing=false
  - names: [llama3_2/1B_full_single_device]
    set: batch=4 checkpointing=false in_backward=true optimizer=paged_8bit
  - names: [llama3_2/1B_lora, llama3_2/1B_lora_single_device, llama3_2/1B_qat_lora,
      llama3_2/1B_qlora_single_device, llama3_2/3B_lora, llama3_2/3B_qat_lora]
    set: batch=4 rank=64 alpha=128 checkpointing=false
  - names: [llama3_2/3B_full]
    set: batch=4 accumulation=8
  - names: [llama3_2/3B_full_single_device]
    set: batch=4 in_backward=true optimizer=paged_8bit
  - names: [llama3_2/3B_lora_single_device, llama3_2/3B_qlora_single_device,
      llama3_2/8B_to_1B_KD_lora_distributed, llama3_2/8B_to_1B_KD_lora_single_device]
    set: batch=4 rank=64 alpha=128
  - names: [llama3_2_vision/11B_full_single_device]
    set: optimizer=paged_8bit
  - names: [llama3_2_vision/11B_lora, llama3_2_vision/11B_lora_single_device, llama3_2_vision/11B_qlora,
      llama3_2_vision/11B_qlora_single_device, llama3_2_vision/90B_lora, llama3_2_vision/90B_qlora]
    set: lr=1e-4
  - names: [llama3_3/70B_full_multinode]
    set: batch=4 length=1024 compile=true dataset.packed=true
  - names: [mistral/7B_full, mistral/7B_full_low_memory]
    set: lr=5e-6
  - names: [mistral/7B_lora]
    set: batch=4 accumulation=1 lr=2e-5 rank=64 data=alpaca head=true
  - names: [mistral/7B_lora_single_device]
    set: batch=4 lr=2e-5 rank=64 data=alpaca head=true
  - names: [mistral/7B_qlora_single_device]
    set: batch=4 lr=2e-5 rank=64 data=alpaca
  - names: [phi3/mini_full, phi4/14B_full, qwen2/7B_full, qwen2_5/3B_full, qwen2_5/7B_full]
    set: accumulation=8 lr=5e-6 data=cleaned
  - names: [phi3/mini_full_low_memory, phi4/14B_full_low_memory]
    set: lr=5e-6 data=cleaned
  - names: [qwen2/0.5B_full, qwen2_5/0.5B_full, qwen2_5/0.5B_full_single_device]
    set: accumulation=8 checkpointing=false data=cleaned
  - names: [qwen2/0.5B_full_single_device]
    set: accumulation=8 data=cleaned
  - names: [qwen2/0.5B_lora, qwen2/0.5B_lora_single_device]
    set: batch=4 lr=2e-3 rank=32 alpha=64
  - names: [qwen2/1.5B_full]
    set: checkpointing=false data=cleaned
  - names: [qwen2/1.5B_full_single_device]
    set: in_backward=true optimizer=paged data=cleaned
  - names: [qwen2/1.5B_lora]
    set: lr=2e-5 rank=32 alpha=64
  - names: [qwen2/1.5B_lora_single_device]
    set: lr=2e-3 rank=32 alpha=64
  - names: [qwen2/1.5_to_0.5B_KD_lora_distributed, qwen2/1.5_to_0.5B_KD_lora_single_device]
    set: batch=8 rank=32 alpha=64
  - names: [qwen2/7B_full_single_device, qwen2_5/3B_full_single_device, qwen2_5/7B_full_single_device]
    set: lr=5e-6 in_backward=true optimizer=paged data=cleaned
  - names: [qwen2_5/0.5B_lora, qwen2_5/0.5B_lora_single_device, qwen2_5/1.5B_lora_single_device]
    set: lr=2e-3 rank=32 alpha=64 checkpointing=false
  - names: [qwen2_5/1.5B_full]
    set: data=cleaned
  - names: [qwen2_5/1.5B_full_single_device]
    set: batch=4 in_backward=true optimizer=paged data=cleaned
  - names: [qwen2_5/1.5B_lora]
    set: lr=2e-5 rank=32 alpha=64 checkpointing=false
  - names: [qwen2_5/72B_lora]
    set: accumulation=1 data=alpaca
