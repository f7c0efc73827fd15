# Distillation on the data, for any student and optimizer. A recipe adds `objective.teacher_model_name_or_path`.
objective:
  type: distill
