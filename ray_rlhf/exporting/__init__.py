"""What an export holds besides the model: template defaults, a Modelfile and a model card."""
