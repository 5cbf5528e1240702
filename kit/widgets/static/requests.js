// Sends the kernel a request, and waits for its reply.

function ask(model, request) {
  // The reply reaches every view of the widget, so it carries the request's id.
  const id = Math.random().toString(36);
  return new Promise((resolve, reject) => {
    const hear = (reply) => {
      if (reply.id !== id) return;
      model.off("msg:custom", hear);
      if (!reply.data) return reject(new Error(reply.error ?? "the file is cut short"));
      resolve(reply.data);
    };
    model.on("msg:custom", hear);
    model.send({ id, ...request });
  });
}

