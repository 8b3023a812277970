package admin

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

func TestADepartedEndpointKeepsItsNameWhenItsAddressIsReused(t *testing.T) {
	var c Catalog
	addr := netip.MustParseAddr("10.244.0.5")
	c.departed.add(Subject{Service: "shop/web", Addr: addr}, report.Owner{Pod: "shop/web-0"})
	if err := c.SetNode(&model.Node{DNSClients: map[netip.Addr]model.DNSClient{addr: {Namespace: "bank", Name: "new"}}}); err != nil {
		t.Fatal(err)
	}
	owners := c.Owners([]Subject{{Service: "shop/web:http", Addr: addr}, {Addr: addr}})
	if owners[0].Pod != "shop/web-0" || owners[1].Pod != "bank/new" {
		t.Errorf("the endpoint is %v, and the client %v", owners[0], owners[1])
	}
}

func TestAClientIsNamedAsOfItsEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c Catalog
		addr := netip.MustParseAddr("10.244.0.5")
		var subjects []Subject
		for _, name := range []string{"forgotten", "old", "new"} {
			pods := map[netip.Addr]model.DNSClient{addr: {Namespace: "ns", Name: name}}
			if err := c.SetNode(&model.Node{DNSClients: pods}); err != nil {
				t.Fatal(err)
			}
			time.Sleep(time.Minute)
			subjects = append(subjects, Subject{Addr: addr, At: time.Now().Unix()})
			time.Sleep(time.Minute)
		}
		if owners := c.Owners(subjects); owners[0].Pod != "" || owners[1].Pod != "ns/old" || owners[2].Pod != "ns/new" {
			t.Errorf("the clients are %v", owners)
		}
	})
}
