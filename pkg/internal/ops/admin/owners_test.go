package admin

import (
	"net/netip"
	"testing"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

func TestADepartedEndpointKeepsItsNameWhenItsAddressIsReused(t *testing.T) {
	var c Catalog
	addr := netip.MustParseAddr("10.244.0.5")
	c.departed.add(Subject{"shop/web", addr}, report.Owner{Pod: "shop/web-0"})
	if err := c.SetNode(&model.Node{DNSClients: map[netip.Addr]model.DNSClient{addr: {Namespace: "bank", Name: "new"}}}); err != nil {
		t.Fatal(err)
	}
	owners := c.Owners(t.Context(), []Subject{{"shop/web:http", addr}, {Addr: addr}})
	if owners[0].Pod != "shop/web-0" || owners[1].Pod != "bank/new" {
		t.Errorf("the endpoint is %v, and the client %v", owners[0], owners[1])
	}
}
