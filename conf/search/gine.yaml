model.virtual_node: [false, true]
model.jumping_knowledge: [false, true]
