"""Run a tf.data service dispatcher and worker, and print the dispatcher's address."""

import tensorflow as tf

if __name__ == "__main__":
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    worker = service.WorkerServer(service.WorkerConfig(dispatcher.target.removeprefix("grpc://")))
    print(dispatcher.target, flush=True)
    worker.join()
