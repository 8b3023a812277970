//go:build qemu

package e2e

// Under emulation, the SYN and the SYN-ACK can each wait half a second for Go without the relay counting as stalled.
// This allows fewer than the four frontends that a fault of one path would hit.
func init() { slowHandshakes = 3 }
