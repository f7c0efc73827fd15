# The same student, for as many steps, with the model of recipe.yaml as its teacher.
extends: [student.yaml, distill]

objective:
  teacher_model_name_or_path: runs/multi30k

training:
  model_path: runs/distilled
  label_smoothing: 0
