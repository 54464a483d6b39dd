package org.underglass.demo.core.benchmark

import org.junit.Assert.assertEquals
import org.junit.Test
import org.underglass.demo.core.VECTORS
import org.underglass.demo.core.getDoubles
import org.underglass.demo.core.getObjects

/** Tests the percentiles and the frame rate meter. */
class StatisticsTest {
    @Test
    fun percentilesMatchNumPy() {
        for (case in VECTORS.getObjects("percentiles")) {
            for ((percent, expected) in listOf(50.0, 95.0).zip(case.getDoubles("expected"))) {
                assertEquals(expected, computePercentile(case.getDoubles("values"), percent), 1e-9)
            }
        }
    }

    @Test
    fun frameRateMeterExcludesPauses() {
        val framePeriodNanos = 40_000_000L
        val meter = FrameRateMeter()
        for (startNanos in listOf(0L, 60_000_000_000)) {
            meter.resetInterval()
            val hasNewAverages =
                (0..13).map { frameIndex ->
                    val timestampNanos = startNanos + frameIndex * framePeriodNanos
                    meter.recordFrame(timestampNanos, restorationNanos = 7_000_000, simulationNanos = 3_000_000)
                }
            assertEquals(13, hasNewAverages.indexOf(true))
            assertEquals(25.0, meter.framesPerSecond, 0.0)
            assertEquals(7.0, meter.restorationMs, 0.0)
            assertEquals(3.0, meter.simulationMs, 0.0)
        }
    }
}
