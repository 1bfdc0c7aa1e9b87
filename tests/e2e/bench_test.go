//go:build e2e && soak

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

// This is a measurement, and needs the harness of a test. See docs/performance.md.
func TestMeasurePodStart(t *testing.T) {
	const samples = 21
	n := useNode(t, systemd)
	n.install()
	const inMemory = "csi: {driver: " + driverName + ", volumeAttributes: {medium: memory}}"
	kinds := []string{"emptyDir: {}", inMemory, "csi: {driver: " + driverName + ", volumeAttributes: {size: 1Gi}}"}
	took := map[string][]time.Duration{}
	for round := range samples {
		for i, kind := range kinds {
			p := pod{name: fmt.Sprintf("pod-%d-%d", round, i), volumes: map[string]string{"data": "volumeAttributes: {medium: memory}"}}
			started := time.Now()
			n.apply(strings.Replace(p.String(), inMemory, kind, 1))
			n.awaitReady(p.name)
			took[kind] = append(took[kind], time.Since(started).Round(time.Millisecond))
			n.kubectl("delete", "pod", p.name)
		}
	}
	for _, kind := range kinds {
		slices.Sort(took[kind])
		t.Logf("%s: median %v, from %v to %v", kind, took[kind][samples/2], took[kind][0], took[kind][samples-1])
	}
}
