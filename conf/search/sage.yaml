model.jumping_knowledge: [false, true]
