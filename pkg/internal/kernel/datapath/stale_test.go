package datapath

import (
	"net/netip"
	"testing"

	"github.com/sluice-proxy/sluice/internal/model"
)

func TestARemovedFrontendIsRememberedUntilItsEntriesAreDeleted(t *testing.T) {
	r, key := newRig(t), frontendKey(model.UDP, netip.MustParseAddrPort("10.96.0.10:53"))
	r.noteFrontendGone(key)
	must(t, r.deleteStaleUDP())
	if r.goneUDP[key] {
		t.Error("the frontend is remembered after its entries were deleted")
	}
	r.noteFrontendGone(key)
	r.kernel.conntrack.Close()
	if err := r.deleteStaleUDP(); err == nil || !r.goneUDP[key] {
		t.Errorf("after the error %v, the frontend is remembered: %t", err, r.goneUDP[key])
	}
}
