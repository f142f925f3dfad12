# MMVP for lmms-eval, read from the current folder, with the prompts of eval.py. docs/elsewhere.md has the command.
task: mmvp_local
dataset_path: csv
dataset_kwargs:
  data_files:
    test: Questions.csv
test_split: test
output_type: generate_until
doc_to_visual: !function mmvp_local.images
doc_to_text: !function mmvp_local.prompt
doc_to_target: !function lmms_eval.tasks.mmvp.utils.mmvp_doc_to_target
process_results: !function lmms_eval.tasks.mmvp.utils.mmvp_process_results
metric_list:
  - metric: mmvp_accuracy
    aggregation: !function lmms_eval.tasks.mmvp.utils.mmvp_aggregate_results
    higher_is_better: true
  - metric: mmvp_pair_accuracy
    aggregation: !function lmms_eval.tasks.mmvp.utils.mmvp_aggregate_pair_results
    higher_is_better: true
generation_kwargs:
  max_new_tokens: 16
  temperature: 0
