package org.underglass.demo.core.util

import kotlin.concurrent.thread
import org.junit.Assert.assertEquals
import org.junit.Assert.assertFalse
import org.junit.Assert.assertNull
import org.junit.Assert.assertTrue
import org.junit.Test

/** Tests the transfer of values between a producer and a consumer. */
class TripleBufferTest {
    private val buffer = TripleBuffer { IntArray(256) }

    private fun publishValue(value: Int): Boolean {
        buffer.writeBuffer.fill(value)
        return buffer.publishBuffer()
    }

    @Test
    fun onlyTheLatestValueIsPending() {
        assertTrue(publishValue(1))
        assertFalse(publishValue(2))
        val acquired = buffer.acquireLatest()!!
        assertNull(buffer.acquireLatest())
        for (value in 3..9) publishValue(value)
        assertEquals(2, acquired[0])
        assertEquals(9, buffer.acquireLatest()!![0])
    }

    @Test(timeout = 60_000)
    fun consumerNeverReadsAPartiallyWrittenBuffer() {
        val finalValue = 50_000
        thread { for (value in 1..finalValue) publishValue(value) }
        var previousValue = 0
        while (previousValue < finalValue) {
            val values = buffer.acquireLatest() ?: continue
            assertTrue(values[0] > previousValue)
            assertTrue(values.all { it == values[0] })
            previousValue = values[0]
        }
    }
}
