package org.underglass.demo.core.util

/**
 * Passes the newest value of a stream from one producer thread to one consumer thread, without allocating.
 *
 * Three buffers are reused: one being written, one pending, and one being read. A pending value that the consumer has
 * not acquired is dropped when the next one is published.
 *
 * @param createBuffer Allocates one buffer. It is called three times.
 */
class TripleBuffer<T>(createBuffer: () -> T) {
    /** The buffer that the producer fills before it calls [publishBuffer]. */
    var writeBuffer = createBuffer()
        private set

    private var pendingBuffer = createBuffer()
    private var readBuffer = createBuffer()
    private var hasPendingValue = false

    /**
     * Makes [writeBuffer] the pending value, and replaces it with a free buffer.
     *
     * @return True if the consumer must be notified. False if this call replaced a value that was still pending.
     */
    @Synchronized
    fun publishBuffer(): Boolean {
        val freeBuffer = pendingBuffer
        pendingBuffer = writeBuffer
        writeBuffer = freeBuffer
        val shouldNotify = !hasPendingValue
        hasPendingValue = true
        return shouldNotify
    }

    /** Returns the pending value, or null if there is none. The consumer owns it until it acquires another. */
    @Synchronized
    fun acquireLatest(): T? {
        if (!hasPendingValue) return null
        hasPendingValue = false
        val freeBuffer = readBuffer
        readBuffer = pendingBuffer
        pendingBuffer = freeBuffer
        return readBuffer
    }
}
