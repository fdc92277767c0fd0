import ft_recipes

run = ft_recipes.Run("lora-single", ft_recipes.load_config("lora-single", "examples/support.yaml"))
for record in run.train():
    print(record.step, record.loss)
print(run.summary["result"])
